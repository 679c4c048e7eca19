#include <sys/stat.h>

#include <filesystem>
#include <fstream>
#include <future>

#include "server/arena/format/purge_file.h"
#include "server/tiers/disk/boot_mark.h"
#include "tests/cache/marked_chunks.h"

namespace kvloft {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::IsEmpty;

absl::Status Purge(Node& node, PurgeScope scope = {}) {
  int ticks = 0;
  return node.cache->Purge(scope, [&ticks] { return ++ticks > 1000; });
}

// Returns once the purge is in force, and has had to wait.
std::future<absl::Status> StartPurge(Node& node, PurgeScope scope = {}) {
  const auto waits = std::make_shared<std::atomic<int>>(0);
  auto purge = std::async(std::launch::async, [&node, scope, waits] {
    return node.cache->Purge(scope, [&] { return ++*waits > 1000; });
  });
  EXPECT_TRUE(Eventually([&] { return *waits > 5; }));
  return purge;
}

bool DataIsZero(const Node& node, size_t level) {
  std::ifstream file(node.FileOf(level, "kvloft.data"), std::ios::binary);
  const std::string bytes(std::istreambuf_iterator<char>(file), {});
  return !bytes.empty() && bytes.find_first_not_of('\0') == std::string::npos;
}

void CopyFiles(const std::string& from, const std::string& to) {
  fs::copy(from, to, fs::copy_options::overwrite_existing | fs::copy_options::recursive);
}

TEST(Purge, ErasesItsScopeFromEveryTierAndLeavesTheRest) {
  Node node(32, {32, 32});
  Marker llama(node, "alice", "llama");
  Marker other_weights(node, "alice", "llama");
  other_weights.spec().fingerprint["weights"] = "2";
  Marker qwen(node, "alice", "qwen");
  Marker bobs(node, "bob", "llama");
  for (Marker* client : {&llama, &other_weights, &qwen, &bobs}) client->Put(Prompt(1, 4));
  node.Drain();
  ASSERT_THAT(llama.Traces(), ElementsAre(0, 1, 2));

  ASSERT_OK(Purge(node, {TagOf("alice"), TagOf("llama")}));
  EXPECT_THAT(llama.Traces(), IsEmpty());
  for (size_t level = 0; level < 3; ++level) EXPECT_EQ(node.TierAt(level).state.purged_chunks, 8U);
  EXPECT_EQ(llama.Get(Prompt(1, 4)) + other_weights.Get(Prompt(1, 4)), 0U);
  EXPECT_EQ(node.Stats().missed_tokens["purged"], 8 * kChunkTokens);
  EXPECT_EQ(qwen.Get(Prompt(1, 4)) + bobs.Get(Prompt(1, 4)), 8U);

  EXPECT_EQ(llama.Put(Prompt(1, 4)).count, 4U);
  node.Drain();
  node.RestartWithEmptyPool();
  EXPECT_EQ(llama.Get(Prompt(1, 4)), 4U);
  EXPECT_EQ(other_weights.Get(Prompt(1, 4)), 0U);
}

TEST(Purge, ErasesWhatWasEvictedBeforeAndKeepsTheDrivesSpace) {
  Node node(64, {64});
  Marker secret(node, "alice", "llama", 8 * kChunkBytes);
  Marker small(node, "bob", "llama", kPageBytes + 1);
  secret.Put(Prompt(1, 8));
  node.Drain();
  small.Put(Prompt(1, 2));
  node.Drain();
  ASSERT_GT(node.TierAt(1).state.evicted_chunks, 0U);
  node.Restart();
  small.Put(Prompt(2, 8));
  node.Drain();
  ASSERT_OK(Purge(node, {.tenant = TagOf("alice")}));
  EXPECT_THAT(secret.Traces(), IsEmpty());
  EXPECT_EQ(small.Get(Prompt(2, 8)), 8U);
  struct stat status{};
  ASSERT_EQ(stat(node.FileOf(1, "kvloft.data").c_str(), &status), 0);
  EXPECT_GE(status.st_blocks * S_BLKSIZE, status.st_size);
}

TEST(Purge, BeatsAStoreThatIsBeingCopied) {
  Node node(16, {16});
  Rank engine(node);
  engine.Compute(Prompt(1, 4));
  engine.copies->Close();
  Pending store = engine.Start(engine.StoreOf(Prompt(1, 4)));
  ASSERT_TRUE(Eventually([&] { return engine.copies->held() == 2; }));
  std::future<absl::Status> purge = StartPurge(node);
  engine.copies->Open();
  EXPECT_OK(purge.get());
  EXPECT_TRUE(DataIsZero(node, 0));
  EXPECT_EQ(Must(store.Wait()).reason, "purged");
  EXPECT_EQ(engine.Restore(Prompt(1, 4)), 0U);
}

TEST(Purge, BeatsAStoreThatWaitsForItsOtherSlice) {
  Node node(16);
  Rank first(node, PlainModel(), 0, 2);
  Rank second(node, PlainModel(), 1, 2);
  first.Compute(Prompt(1, 4));
  second.Compute(Prompt(1, 4));
  ASSERT_EQ(first.Start(first.StoreOf(Prompt(1, 4), 0, "id")).Count(), 4U);
  ASSERT_OK(Purge(node));
  EXPECT_EQ(Must(second.Start(second.StoreOf(Prompt(1, 4), 0, "id")).Wait()).reason, "purged");
  EXPECT_TRUE(DataIsZero(node, 0));
}

TEST(Purge, EndsAnotherTenantsStalledStoreWhoseRoomStillHoldsThePurgedBytes) {
  Node node(4);
  Marker secret(node, "alice", "llama");
  secret.Put(Prompt(1, 4));
  Rank first(node, PlainModel(), 0, 2);
  first.Compute(Prompt(1, 1));
  ASSERT_EQ(first.Start(first.StoreOf(Prompt(1, 1), 0, "id")).Count(), 1U);
  std::future<absl::Status> purge = StartPurge(node, {.tenant = TagOf("alice")});
  EXPECT_THAT(secret.Traces(), ElementsAre(0));
  node.clock.Advance(absl::Seconds(4));
  EXPECT_OK(purge.get());
  EXPECT_THAT(secret.Traces(), IsEmpty());
}

TEST(Purge, BeatsACascadeInFlight) {
  Node node(64, {16});
  Marker secret(node, "alice", "llama");
  node.gates[0].writes.Close();
  secret.Put(Prompt(1, 4));
  ASSERT_TRUE(Eventually([&] { return node.gates[0].writes.held() == 4; }));
  std::future<absl::Status> purge = StartPurge(node);
  node.gates[0].writes.Open();
  EXPECT_OK(purge.get());
  EXPECT_THAT(secret.Traces(), IsEmpty());
  node.Drain();
  EXPECT_EQ(node.TierAt(1).state.chunks, 0U);
}

TEST(Purge, BeatsAPromotionAndItsLoadInFlight) {
  Node node(64, {16});
  Rank(node).Store(Prompt(1, 4));
  node.Drain();
  node.RestartWithEmptyPool();
  Rank engine(node);
  node.gates[0].reads.Close();
  Pending load = engine.Start(engine.LoadOf(engine.Lookup(Prompt(1, 4))));
  ASSERT_TRUE(Eventually([&] { return node.gates[0].reads.held() == 4; }));
  std::future<absl::Status> purge = StartPurge(node);
  EXPECT_EQ(Must(load.Wait()).reason, "purged");
  node.gates[0].reads.Open();
  EXPECT_OK(purge.get());
  EXPECT_TRUE(DataIsZero(node, 0) && DataIsZero(node, 1));
  EXPECT_TRUE(engine.Untouched());
  EXPECT_EQ(engine.Restore(Prompt(1, 4)), 0U);
}

TEST(Purge, EndsItsLeasesAndTellsWatchers) {
  Node node(16);
  Marker secret(node, "alice", "llama");
  Marker other(node, "bob", "llama");
  secret.Put(Prompt(1, 4));
  other.Put(Prompt(1, 4));
  const LookupResult hit = secret.Lookup(Prompt(1, 4));
  const LookupResult others_hit = other.Lookup(Prompt(1, 4));
  const auto stream = Must(node.cache->WatchEvents({}));
  ASSERT_OK(Purge(node, {.tenant = TagOf("alice")}));
  EXPECT_THAT(secret.Traces(), IsEmpty());
  EXPECT_EQ(secret.Load(hit).reason, "lease_ended");
  EXPECT_EQ(other.Load(others_hit).count, 4U);
  EXPECT_EQ(node.Stats().missed_tokens["purged"], 4 * kChunkTokens);
  const EventBatch batch = Must(stream->Next());
  ASSERT_EQ(batch.events.size(), 1U);
  EXPECT_EQ(batch.events[0].change, Change::kPurged);
  EXPECT_THAT(batch.events[0].keys, testing::UnorderedElementsAreArray(Prompt(1, 4)));
}

TEST(Purge, NamesATierThatCannotEraseAndKeepsTrying) {
  Node node(16, {16});
  Marker secret(node, "alice", "llama");
  secret.Put(Prompt(1, 4));
  node.Drain();
  const std::string in_the_way = node.FileOf(1, "kvloft.purges.new");
  fs::create_directory(in_the_way);
  EXPECT_TRUE(Fails(Purge(node), absl::StatusCode::kAborted, "tier disk: cannot create"));
  EXPECT_EQ(secret.Get(Prompt(1, 4)), 0U);
  fs::remove(in_the_way);
  node.clock.Advance(absl::Seconds(5));
  node.cache->Tick();
  EXPECT_TRUE(Eventually([&] { return fs::exists(node.FileOf(1, kPurgeFileName)); }));
}

// As after a power loss that kept the ledger and lost every later write.
TEST(Purge, StaleRecordsOverIntactBytesDoNotUndoIt) {
  for (const size_t level : {0, 1}) {
    Node node(16, {16});
    Marker secret(node, "alice", "llama");
    Marker other(node, "alice", "qwen");
    secret.Put(Prompt(1, 4));
    other.Put(Prompt(1, 4));
    node.Drain();
    const TempFolder before;
    CopyFiles(node.FileOf(level, ""), before.path());
    ASSERT_OK(Purge(node, {.name = TagOf("llama")}));
    node.Stop();
    fs::remove_all(node.FileOf(1 - level, ""));
    CopyFiles(before.path(), node.FileOf(level, ""));
    node.Start();
    EXPECT_EQ(secret.Get(Prompt(1, 4)), 0U);
    EXPECT_TRUE(Eventually([&] { return secret.Traces().empty(); }));
    EXPECT_EQ(other.Get(Prompt(1, 4)), 4U);
  }
}

// As after a power loss that kept a chunk's bytes, and the record of the one that it replaced.
void HideUnderStaleRecords(Node& node, Marker& secret, Marker& other) {
  other.Put(Prompt(1, 4));
  node.Drain();
  const TempFolder before;
  fs::copy(node.FileOf(1, "kvloft.table"), before.path());
  secret.Put(Prompt(1, 2));
  node.Drain();
  node.Stop();
  CopyFiles(before.path(), node.FileOf(1, ""));
  std::ofstream(node.FileOf(1, kBootMarkName)) << "the id of another boot";
  node.RestartWithEmptyPool();
}

TEST(Purge, ErasesBytesThatLieUnderAnotherChunksRecord) {
  Node node(16, {4});
  Marker other(node, "alice", "qwen");
  Marker secret(node, "alice", "llama");
  HideUnderStaleRecords(node, secret, other);
  node.Restart();  // A clean stop does not vouch for what was never verified.
  ASSERT_THAT(secret.Traces(), ElementsAre(1));
  ASSERT_OK(Purge(node, {.name = TagOf("llama")}));
  EXPECT_THAT(secret.Traces(), IsEmpty());
  EXPECT_EQ(node.TierAt(1).state.chunks, 2U);
}

TEST(Purge, ErasesBytesUnderTheRecordOfAChunkThatAWrongClockWithholds) {
  const auto wall = std::make_shared<FakeClock>();
  wall->Advance(absl::Hours(500'000));
  Node node(16, {4});
  node.options.wall_clock = wall;
  // The TTL comes with the last restart. Before it, erasing would take space that the stores need.
  node.Restart();
  node.options.retention.ttl = absl::Hours(1);
  Marker other(node, "alice", "qwen");
  Marker secret(node, "alice", "llama");
  HideUnderStaleRecords(node, secret, other);
  wall->Advance(absl::Hours(48));
  ASSERT_THAT(secret.Traces(), ElementsAre(1));
  ASSERT_OK(Purge(node, {.name = TagOf("llama")}));
  EXPECT_THAT(secret.Traces(), IsEmpty());
  EXPECT_EQ(node.TierAt(1).state.chunks, 2U);
}

// The pool may be scrubbed before the drive, so no purge would find them there.
TEST(Purge, BytesUnderAnotherChunksRecordAreNotLeftInThePoolByALoad) {
  Node node(16, {4});
  Marker other(node, "alice", "qwen");
  Marker secret(node, "alice", "llama");
  HideUnderStaleRecords(node, secret, other);
  ASSERT_EQ(other.Get(Prompt(1, 4)), 2U);
  node.Stop();
  EXPECT_THAT(secret.Traces(), ElementsAre(1));
}

// As after a power loss that tore the write of a chunk's last page, beyond the chunk's end.
TEST(Purge, ErasesBytesThatLieInThePaddingOfAnIntactChunk) {
  Node node(16, {4});
  Marker other(node, "alice", "qwen", kChunkBytes - 1024);
  const Marker secret(node, "alice", "llama");
  other.Put(Prompt(1, 2));
  node.Drain();
  node.Stop();
  std::fstream(node.FileOf(1, "kvloft.data")).seekp(kChunkBytes - 512) << "<alice/llama>";
  std::ofstream(node.FileOf(1, kBootMarkName)) << "the id of another boot";
  node.RestartWithEmptyPool();
  ASSERT_THAT(secret.Traces(), ElementsAre(1));
  ASSERT_OK(Purge(node, {.name = TagOf("llama")}));
  EXPECT_THAT(secret.Traces(), IsEmpty());
  EXPECT_EQ(node.TierAt(1).state.chunks, 1U);
}

TEST(Purge, ReachesATierThatWasAbsentAtTheTime) {
  Node node(16, {16});
  Marker secret(node, "alice", "llama");
  secret.Put(Prompt(1, 4));
  node.Drain();
  node.disk_chunks = {};
  node.Restart();
  EXPECT_TRUE(Fails(Purge(node, {.name = TagOf("llama")}), absl::StatusCode::kAborted, "is away"));
  node.disk_chunks = {16};
  ASSERT_THAT(secret.Traces(), ElementsAre(1));
  node.Restart();
  EXPECT_EQ(secret.Get(Prompt(1, 4)), 0U);
  EXPECT_TRUE(Eventually([&] { return secret.Traces().empty(); }));
  EXPECT_TRUE(fs::exists(node.FileOf(1, kPurgeFileName)));
}

TEST(Purge, OneThatIsLearntFromAnotherDaemonHoldsToo) {
  Node node(16, {16});
  Node elsewhere(16);
  Marker secret(node, "alice", "llama");
  secret.Put(Prompt(1, 4));
  node.Drain();
  secret.Lookup(Prompt(1, 4));
  const auto tell = [&] {
    node.cache->MergePeerPurges({elsewhere.cache->MergePeerPurges({}, "")}, "elsewhere");
  };
  tell();
  ASSERT_OK(Purge(elsewhere));
  tell();
  EXPECT_EQ(secret.Get(Prompt(1, 4)), 0U);
  EXPECT_TRUE(Eventually([&] { return node.cache->Tick(), secret.Traces().empty(); }));
}

TEST(Purge, AtTheLedgersLimitItIsRefusedAndEndsNothing) {
  Node node(16);
  Marker kept(node, "alice", "llama");
  kept.Put(Prompt(1, 4));
  std::vector<PurgeRecord> purges;
  for (NameTag name = 1; name < PurgeLedger::kEntriesPerEra; ++name) purges.push_back({{0, name}});
  const auto earlier = std::make_shared<PurgeLedger>();
  earlier->Add(purges);
  node.cache->MergePeerPurges({.owed = earlier}, "elsewhere");
  EXPECT_OK(Purge(node, {.name = TagOf("the last that fits")}));
  EXPECT_TRUE(Fails(Purge(node, {.name = TagOf("one more")}), absl::StatusCode::kResourceExhausted,
                    "nothing was purged"));
  EXPECT_EQ(kept.Get(Prompt(1, 4)), 4U);
  EXPECT_OK(Purge(node));
  EXPECT_OK(Purge(node, {.name = TagOf("one more")}));
}

TEST(Purge, AFolderWhoseListOfPlacesIsDamagedKeepsItsChunksAndStillCatchesUp) {
  Node node(16, {16});
  Marker secret(node, "alice", "llama");
  Marker other(node, "alice", "qwen");
  for (Marker* client : {&secret, &other}) client->Put(Prompt(1, 4));
  node.Drain();
  node.disk_chunks = {};
  node.Restart();
  EXPECT_FALSE(Purge(node, {.name = TagOf("llama")}).ok());
  std::ofstream(node.FileOf(1, kPlacesFileName)) << "all that is left of a list of places";
  node.disk_chunks = {16};
  node.Restart();
  EXPECT_OK(Purge(node, {.name = TagOf("another")}));
  node.RestartWithEmptyPool();
  EXPECT_EQ(secret.Get(Prompt(1, 4)), 0U);
  EXPECT_EQ(other.Get(Prompt(1, 4)), 4U);
}

TEST(Purge, ADamagedLedgerIsRestoredFromTheListOfPlaces) {
  Node node(16, {16});
  Marker later(node, "alice", "llama");
  ASSERT_OK(Purge(node));
  later.Put(Prompt(1, 4));
  node.Drain();
  node.Stop();
  std::ofstream(node.FileOf(1, kPurgeFileName)) << "all that is left of a list of purges";
  node.RestartWithEmptyPool();
  EXPECT_EQ(later.Get(Prompt(1, 4)), 4U);
  EXPECT_EQ(node.TierAt(1).checksum_failures, 1U);
  node.RestartWithEmptyPool();
  EXPECT_EQ(node.TierAt(1).checksum_failures, 0U);
}

TEST(Purge, AFolderThatHasLostBothCopiesOfItsLedgerIsErased) {
  Node node(16, {16});
  Marker secret(node, "alice", "llama");
  secret.Put(Prompt(1, 4));
  node.Drain();
  node.Stop();
  std::ofstream(node.FileOf(1, kPurgeFileName)) << "all that is left of a list of purges";
  fs::remove(node.FileOf(1, kPlacesFileName));
  node.RestartWithEmptyPool();
  EXPECT_THAT(secret.Traces(), IsEmpty());
  EXPECT_EQ(secret.Get(Prompt(1, 4)), 0U);
  EXPECT_EQ(node.TierAt(1).checksum_failures, 1U);
  secret.Put(Prompt(1, 4));
  node.Drain();
  node.RestartWithEmptyPool();
  EXPECT_EQ(secret.Get(Prompt(1, 4)), 4U);
}

}  // namespace
}  // namespace kvloft
