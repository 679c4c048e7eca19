// What a GPU, a drive or a tenant gets done while a lock or the threads that all of them share are
// stuck.
#include <atomic>
#include <future>
#include <thread>

#include "tests/cache/marked_chunks.h"
#include "tests/cache/node.h"
#include "tests/support/chunks.h"

namespace kvloft {
namespace {

// Holds every thread that enters until it is opened.
class Trap {
 public:
  void Enter() {
    ++caught_;
    std::shared_future(opened_).wait();
  }
  void AwaitThreads(int count) const {
    EXPECT_TRUE(Eventually([&] { return caught_ == count; }));
  }
  void Open() { open_.set_value(); }

 private:
  std::atomic<int> caught_ = 0;
  std::promise<void> open_;
  const std::shared_future<void> opened_ = open_.get_future();
};

// Keeps every thread of the workers busy for as long as it exists.
class StuckWorkers {
 public:
  explicit StuckWorkers(ThreadPool& workers) : workers_(workers) {
    for (int i = 0; i < workers.threads(); ++i) workers.Post([this] { trap_.Enter(); });
    trap_.AwaitThreads(workers.threads());
  }
  ~StuckWorkers() {
    trap_.Open();
    workers_.WaitUntilIdle();
  }

 private:
  ThreadPool& workers_;
  Trap trap_;
};

// Holds the arena's lock for as long as it exists, from within an observer.
class StuckArena {
 public:
  explicit StuckArena(Arena& arena) : arena_(arena), pin_(arena.Allocate(TestChunk(1))) {
    arena.Publish(pin_);
    arena.Observe([this](const ChunkId& id, Change /*change*/) {
      if (id == pin_.chunk().id) trap_.Enter();
    });
    thread_ = std::thread([this] { arena_.Erase(pin_); });
    trap_.AwaitThreads(1);
  }
  ~StuckArena() {
    trap_.Open();
    thread_.join();
    arena_.Observe(nullptr);
  }

 private:
  Arena& arena_;
  const Pin pin_;
  Trap trap_;
  std::thread thread_;
};

// An empty tier in which marking one tenant's chain as used gets stuck.
class TierThatTrapsATenant final : public Tier {
 public:
  TierThatTrapsATenant(const std::string& tenant, Trap& trap) : tag_(TagOf(tenant)), trap_(trap) {}

  void Touch(absl::Span<const ChunkId> /*chain*/, const Access& access) override {
    if (access.tenant == tag_) trap_.Enter();
  }

  bool Contains(const ChunkId& /*id*/) const override { return false; }
  std::unique_ptr<TierPin> TryPin(const ChunkId& /*id*/) override { return nullptr; }
  void Read(const ChunkId& /*id*/, absl::Span<const Bytes> /*pages*/, ReadDone /*done*/) override {
    ADD_FAILURE() << "the tier has nothing to read";
  }
  void Write(const ChunkInfo& /*chunk*/, std::shared_ptr<WriteSource> /*source*/,
             WriteDone /*done*/) override {
    ADD_FAILURE() << "the tier is read-only";
  }
  void Discard(const ChunkId& /*id*/) override {}
  void Observe(const Observer& /*observer*/) override {}
  ListCursor List(uint64_t /*cursor*/, std::vector<ChunkId>& /*ids*/) const override { return {}; }
  void SetRules(std::shared_ptr<const RetentionRules> /*rules*/) override {}
  void EraseDead(EraseDone done) override { done(absl::OkStatus()); }
  std::vector<PlaceReport> Places() const override { return {}; }
  void Probe(ProbeDone done) override { done(absl::OkStatus()); }
  TierState State() const override { return {}; }

 private:
  const NameTag tag_;
  Trap& trap_;
};

// Lets the transfer's first batches go while the pool's lock is held, and waits for its last.
void ExpectBatchesWithoutThePoolsLock(Node& node, Rank& rank, int batches) {
  ASSERT_TRUE(Eventually([&] { return rank.copies->held() == 2; }));
  const int expected = rank.copies->arrivals - 2 + batches;
  const StuckArena stuck(node.pool().arena());
  rank.copies->Open();
  EXPECT_TRUE(Eventually([&] { return rank.copies->arrivals == expected; }));
}

TEST(Independence, BatchesToAndFromThePoolDoNotTakeItsLock) {
  Node node(64);
  Rank rank(node);
  const std::vector<Key> keys = Prompt(1, 40);
  rank.Compute(keys);
  rank.copies->Close();
  Pending store = rank.Start(rank.StoreOf(keys));
  ExpectBatchesWithoutThePoolsLock(node, rank, 20);
  ASSERT_EQ(store.Count(), 40);

  rank.Wipe();
  rank.copies->Close();
  Pending load = rank.Start(rank.LoadOf(rank.Lookup(keys)));
  ExpectBatchesWithoutThePoolsLock(node, rank, 20);
  EXPECT_EQ(load.Count(), 40);
  for (uint32_t position = 0; position < 40; ++position) EXPECT_TRUE(rank.Holds(keys, position));
}

TEST(Independence, ADriveIsWrittenAndReadWithoutTheWorkers) {
  Node node(32, {128});
  Rank rank(node);
  const std::vector<Key> keys = Prompt(1, 8);
  node.gates[0].writes.Close();
  ASSERT_EQ(rank.Store(keys), 8);
  {
    const StuckWorkers stuck(node.workers);
    node.gates[0].writes.Open();
    EXPECT_TRUE(Eventually([&] { return node.TierAt(1).state.chunks == 8; }));
  }
  for (int other = 2; other < 10; ++other) rank.Store(Prompt(other, 8)), node.Drain();
  const uint64_t written_bytes = node.TierAt(0).written_bytes;
  const StuckWorkers stuck(node.workers);
  LookupParams prefetch = rank.LookupOf(keys);
  prefetch.readers = 0;
  ASSERT_EQ(Must(node.cache->Lookup(prefetch)).count, 8);
  EXPECT_TRUE(
      Eventually([&] { return node.TierAt(0).written_bytes == written_bytes + 8 * kChunkBytes; }));
}

TEST(Independence, AChunkGoesFromADriveToHostMemoryOnTheThreadThatCheckedIt) {
  Node node(32, {128});
  Marker client(node, "", "model");
  for (int prompt = 0; prompt < 64; ++prompt) client.Put(Prompt(prompt, 1)), node.Drain();
  node.gates[0].reads.Close();
  const LookupResult hit = client.Lookup(Prompt(0, 1));
  std::future<TransferResult> load;
  const StuckWorkers stuck(node.workers);
  load = std::async(std::launch::async, [&] { return client.Load(hit); });
  ASSERT_TRUE(Eventually([&] { return node.Stats().transfers_in_flight == 1; }));
  node.cache->Tick();  // The load has asked for its chunk after this at the latest.
  node.gates[0].reads.Open();
  ASSERT_EQ(load.wait_for(std::chrono::seconds(20)), std::future_status::ready);
  EXPECT_EQ(load.get().count, 1);
}

TEST(Independence, OneTenantsLookupDoesNotHoldUpTheStoresOfAnother) {
  Trap trap;
  TierThatTrapsATenant tier("alice", trap);
  Node node(32);
  node.last_tier = &tier;
  node.options.tiers = {{.read_only = true}};
  node.Restart();
  Marker alice(node, "alice", "model");
  Marker bob(node, "bob", "model");
  std::thread lookup([&] { alice.Lookup(Prompt(1, 4)); });
  trap.AwaitThreads(1);
  std::future<uint32_t> restored = std::async(std::launch::async, [&] {
    bob.Put(Prompt(2, 4));
    return bob.Get(Prompt(2, 4));
  });
  EXPECT_EQ(restored.wait_for(std::chrono::seconds(20)), std::future_status::ready);
  trap.Open();
  lookup.join();
  EXPECT_EQ(restored.get(), 4);
}

TEST(Independence, AStoreIsChecksummedOnItsDevicesThreads) {
  ThreadPool checkers("test", 1);
  Node node(32, {128});
  node.checkers = &checkers;
  Rank first(node, PlainModel(), 0, 2);
  Rank second(node, PlainModel(), 1, 2);
  const std::vector<Key> keys = Prompt(1, 8);
  auto stuck_checkers = std::make_unique<StuckWorkers>(checkers);
  for (Rank* rank : {&first, &second}) {
    rank->Compute(keys);
    EXPECT_EQ(rank->Start(rank->StoreOf(keys, 0, "id")).Count(), 8);
  }
  node.workers.WaitUntilIdle();
  const StuckWorkers stuck(node.workers);
  const TierStats unsealed = node.TierAt(1);
  EXPECT_EQ(unsealed.backlog_bytes + unsealed.written_bytes, 0);
  stuck_checkers = nullptr;
  EXPECT_TRUE(Eventually([&] { return node.TierAt(1).state.chunks == 8; }));
}

}  // namespace
}  // namespace kvloft
