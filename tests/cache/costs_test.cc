// Restoring or computing, admission and hints, in the real cache on a clock that the test moves.

#include <optional>

#include "tests/cache/node.h"

namespace kvloft {
namespace {

using absl::Milliseconds;
using absl::Seconds;

// 16 ms a chunk.
constexpr PrefillCost kPrefill{.seconds_per_token = 0.001};

uint64_t WrittenChunks(const Node& node) { return node.TierAt(1).written_bytes / kChunkBytes; }

// Conversations 0 to 3 have 20 chunks on the disk alone, whose reads have taken 100 ms.
class SlowDisk : public testing::Test {
 protected:
  SlowDisk() {
    for (int conversation = 0; conversation < 4; ++conversation) {
      EXPECT_EQ(Rank(node_).Store(Prompt(conversation, 20)), 20U);
    }
    node_.Drain();
    node_.RestartWithEmptyPool();
    engine_.emplace(node_);
    reads_.Close();
    Release(engine_->Lookup(Prompt(0, 1)));
    EndReadsAfter(Milliseconds(100));
  }

  void EndReadsAfter(absl::Duration time) {
    EXPECT_TRUE(Eventually([&] { return reads_.held() > 0; }));
    node_.clock.Advance(time);
    reads_.Open();
    EXPECT_TRUE(Eventually([&] { return node_.Quiet(); }));
  }

  LookupResult Lookup(const std::vector<Key>& keys, const PrefillCost& prefill = kPrefill) {
    LookupParams params = engine_->LookupOf(keys);
    params.prefill = prefill;
    return Must(node_.cache->Lookup(params));
  }

  uint32_t Release(const LookupResult& hit) {
    if (hit.lease) node_.cache->Release(*hit.lease);
    return hit.count;
  }

  Node node_{128, {128}};
  Gate& reads_ = node_.gates[0].reads;
  std::optional<Rank> engine_;
};

TEST_F(SlowDisk, AShortPromptIsComputedAndALongOneRestored) {
  const int reads = reads_.arrivals;
  const LookupResult hit = Lookup(Prompt(1, 6));
  EXPECT_EQ(hit.count, 0U);
  EXPECT_EQ(hit.reach, 0U);
  EXPECT_FALSE(hit.lease);
  EXPECT_EQ(MissedChunks(node_, "too_slow"), 6U);
  EXPECT_EQ(MissedChunks(node_, "incomplete"), 0U);
  EXPECT_TRUE(node_.Quiet());
  EXPECT_EQ(reads_.arrivals, reads);

  EXPECT_EQ(Release(Lookup(Prompt(2, 7))), 7U);
}

TEST_F(SlowDisk, TheHeadInThePoolIsRestoredWithoutTheTailOnTheDisk) {
  const LookupResult hit = Lookup(Prompt(0, 4));
  ASSERT_EQ(hit.count, 1U);
  EXPECT_EQ(engine_->Start(engine_->LoadOf(hit)).Count(), 1U);
  EXPECT_TRUE(engine_->Holds(Prompt(0, 4), 0));
  EXPECT_EQ(MissedChunks(node_, "too_slow"), 3U);
}

TEST_F(SlowDisk, WhatWasComputedIsStoredAgainOnlyTheSecondTimeAndOnlyInThePool) {
  for (const uint64_t pooled_chunks : {1, 5}) {
    ASSERT_EQ(Lookup(Prompt(1, 4)).count, 0U);
    ASSERT_EQ(engine_->Store(Prompt(1, 4)), 4U);
    node_.Drain();
    EXPECT_EQ(node_.TierAt(0).state.chunks, pooled_chunks);
  }
  EXPECT_EQ(WrittenChunks(node_), 0U);
  EXPECT_EQ(Release(Lookup(Prompt(1, 4))), 4U);
}

TEST_F(SlowDisk, AProbeNoticesThatItHasRecovered) {
  node_.clock.Advance(Seconds(1));
  reads_.Close();
  EXPECT_EQ(Lookup(Prompt(1, 2)).count, 0U);
  EndReadsAfter(Milliseconds(2));
  EXPECT_EQ(node_.TierAt(1).read_speed.latency, Milliseconds(2));
  EXPECT_EQ(Release(Lookup(Prompt(2, 2))), 2U);
}

TEST_F(SlowDisk, LeasedChunksAreInItsQueueUntilTheyAreRead) {
  reads_.Close();
  const LookupResult first = engine_->Lookup(Prompt(1, 20));
  const LookupResult same = engine_->Lookup(Prompt(1, 20));
  const LookupResult second = engine_->Lookup(Prompt(2, 20));
  const LookupResult third = engine_->Lookup(Prompt(3, 20));
  EXPECT_EQ(node_.TierAt(1).read_speed.queued_bytes, 60 * kChunkBytes);
  // A quarter of the pool is read at a time, which gives 32 chunks in 100 ms.
  EXPECT_EQ(Release(Lookup(Prompt(0, 10))), 1U);
  Release(third);
  EXPECT_EQ(node_.TierAt(1).read_speed.queued_bytes, 40 * kChunkBytes);
  Release(first), Release(same), Release(second);
  EndReadsAfter(Milliseconds(100));
  EXPECT_EQ(node_.TierAt(1).read_speed.queued_bytes, 0U);
}

void Configure(Node& node, const TierConfig& config) {
  node.options.tiers = {config};
  node.Restart();
}

// Returns how many chunks hit.
uint32_t Serve(Node& node, Rank& engine, const std::vector<Key>& keys) {
  const uint32_t hit = engine.Restore(keys);
  engine.Start(engine.StoreOf(keys, hit)).Count();
  node.Drain();
  return hit;
}

void ServeJunk(Node& node, Rank& engine, int prompts) {
  for (int name = 0; name < prompts; ++name) Serve(node, engine, Prompt(1000 + name, 1));
}

TEST(Admission, DeclinedChunksAreCountedOnceAndMissedAsDeclined) {
  Node node(16, {200});
  Rank engine(node);
  ServeJunk(node, engine, 300);
  ASSERT_EQ(node.TierAt(1).unread_namespaces, 1U);
  const uint64_t written = WrittenChunks(node);
  EXPECT_EQ(written + node.TierAt(1).dropped_chunks.at("unread"), 300U);

  for (int name = 0; name < 8; ++name) {
    for (uint32_t start = 0; start < 8; start += 2) engine.Store(Prompt(name, start + 2), start);
    node.Drain();
  }
  EXPECT_EQ(WrittenChunks(node) + node.TierAt(1).dropped_chunks.at("unread"), 364U);
  EXPECT_THAT(WrittenChunks(node) - written, testing::AnyOf(0U, 8U));
  const uint64_t hit = engine.Restore(Prompt(0, 8)) + engine.Restore(Prompt(1, 8));
  EXPECT_EQ(MissedChunks(node, "declined"), 16 - hit);
  EXPECT_EQ(node.TierAt(1).unread_namespaces, 0U);
}

TEST(Admission, ATierWithRoomTakesWhatNobodyHasReadYet) {
  Node node(16, {400});
  Rank engine(node);
  for (int name = 0; name < 400; ++name) {
    ASSERT_EQ(engine.Restore(Prompt(name, 1)), 0U);
    ASSERT_EQ(engine.Store(Prompt(name, 1)), 1U);
    node.Drain();
  }
  EXPECT_EQ(node.TierAt(1).unread_namespaces, 0U);
  for (int name = 0; name < 400; ++name) ASSERT_EQ(engine.Restore(Prompt(name, 1)), 1U) << name;
}

TEST(Admission, WritesThatAreQueuedTakeUpRoom) {
  Node node(64, {300});
  Rank engine(node);
  ServeJunk(node, engine, 290);
  node.gates[0].writes.Close();
  // The first prompt fills the writes under way, so that the drive does not hear of the others.
  for (int name = 0; name < 4; ++name)
    ASSERT_EQ(engine.Store(Prompt(name, name == 0 ? 8 : 2)), name == 0 ? 8U : 2U);
  EXPECT_TRUE(Eventually([&] { return node.TierAt(1).dropped_chunks.at("unread") >= 2; }));
  node.gates[0].writes.Open();
}

TEST(Admission, TheRoomEndsAtATenantsQuota) {
  Node node(16, {1200});
  node.options.retention.tenants = {{.name = "small", .quotas = {{.percent = 25}}}};
  node.Restart();
  NamespaceSpec model = PlainModel();
  model.tenant = "small";
  Rank engine(node, model);
  ServeJunk(node, engine, 400);
  EXPECT_EQ(node.TierAt(1).state.chunks, 300U);
  EXPECT_LT(WrittenChunks(node), 310U);
}

TEST(Admission, TheSpaceThatChunksOfSeveralSizesLeaveFreeIsNoRoom) {
  Node node(16, {320}, Policy::kLru);
  Rank other(node, PlainModel("other", 2 * kChunkBytes));
  Rank engine(node);
  // This chunk stays in use, so the tier always has two sizes.
  for (int name = 0; name < 400; ++name) {
    if (name % 50 == 0) other.Store(Prompt(0, 1));
    Serve(node, engine, Prompt(name, 1));
  }
  EXPECT_GE(WrittenChunks(node), 304U);
  EXPECT_LT(WrittenChunks(node), 314U);
}

// 30 conversations at a time take turns, and each ends after 8.
double HitRateOfConversations(Node& node, Rank& engine) {
  double hits = 0;
  double chunks = 0;
  for (int turn = 0; turn < 720; ++turn) {
    const int round = turn / 30;
    const std::vector<Key> keys = Prompt(turn % 30 + 30 * (round / 8), 2 + round % 8);
    const uint32_t hit = engine.Restore(keys);
    engine.Store(keys, hit);
    node.Drain();
    hits += hit;
    chunks += static_cast<double>(keys.size());
  }
  return hits / chunks;
}

TEST(Admission, CutsUnreadWritesToAFullTierByNineTenthsAndKeepsTheHitsWhenReuseBegins) {
  constexpr int kJunk = 5000;
  Node node(32, {512});
  Rank engine(node);
  ServeJunk(node, engine, kJunk);
  ASSERT_EQ(node.TierAt(1).state.chunks, 512U);
  EXPECT_LT(WrittenChunks(node) - 512, (kJunk - 512) / 10U);

  Node all(32, {512});
  Configure(all, {.admit_all = true});
  Rank other(all);
  ServeJunk(all, other, 600);
  EXPECT_EQ(WrittenChunks(all), 600U);
  const double with_all = HitRateOfConversations(all, other);
  EXPECT_GT(with_all, 0.7);
  EXPECT_GT(HitRateOfConversations(node, engine), with_all - 0.03);
}

TEST(Admission, ABudgetIsSpentOnWholePrompts) {
  Node node(64, {1024});
  Configure(node, {.admit_all = true, .write_budget_bytes = 24 * kChunkBytes});
  Rank engine(node);
  for (int hour = 0; hour < 12; ++hour) {
    for (uint32_t start = 0; start < 6; start += 2) engine.Store(Prompt(hour, start + 2), start);
    node.Drain();
    EXPECT_EQ(WrittenChunks(node), hour < 6 ? 6U : 12U);
    node.clock.Advance(absl::Hours(1));
  }
  EXPECT_EQ(node.TierAt(1).dropped_chunks.at("over_budget"), 60U);
}

uint32_t Keep(Rank& engine, const std::vector<Key>& keys, absl::Duration time, uint32_t start = 0) {
  engine.Compute(keys, start);
  StoreParams params = engine.StoreOf(keys, start);
  params.keep = time;
  return engine.Start(std::move(params)).Count();
}

void Flood(Node& node, Rank& engine) {
  static int name = 5000;
  for (int i = 0; i < 8; ++i) {
    ASSERT_EQ(engine.Store(Prompt(++name, 16)), 16U);
    node.Drain();
  }
}

void Pass(Node& node, absl::Duration time) {
  node.clock.Advance(time);
  node.cache->Tick();
}

TEST(Keep, AChainOutlastsAFloodForItsTimeAndWithinAnEighthOfEachTier) {
  Node node(32, {64}, Policy::kLru);
  Rank engine(node);
  ASSERT_EQ(Keep(engine, Prompt(1, 12), Seconds(100)), 12U);
  node.Drain();
  Pass(node, Seconds(99));
  Flood(node, engine);
  EXPECT_EQ(node.TierAt(0).kept_bytes, 4 * kChunkBytes);
  EXPECT_EQ(node.TierAt(1).kept_bytes, 8 * kChunkBytes);
  EXPECT_EQ(engine.Restore(Prompt(1, 12)), 8U);

  Pass(node, Seconds(1));
  Flood(node, engine);
  EXPECT_EQ(engine.Restore(Prompt(1, 12)), 0U);
}

TEST(Keep, ATierKeepsTheHeadOfAChainThoughItsTailIsWrittenFirst) {
  Node node(32, {64}, Policy::kLru);
  Rank engine(node);
  Gate& writes = node.gates[0].writes;
  writes.Close();
  ASSERT_EQ(Keep(engine, Prompt(1, 12), Seconds(100)), 12U);
  // One of the first four writes ends last.
  for (int passed = 0; passed < 11; ++passed) {
    ASSERT_TRUE(Eventually([&] { return writes.held() > 1; }));
    writes.Release(1);
  }
  EXPECT_TRUE(Eventually([&] { return WrittenChunks(node) == 11; }));
  writes.Open();
  node.Drain();
  Flood(node, engine);
  EXPECT_EQ(engine.Restore(Prompt(1, 12)), 8U);
  Pass(node, Seconds(100));
}

TEST(Keep, AStoreOfNoBlocksKeepsWhatIsHeldForAnHourAtMost) {
  Node node(32, {}, Policy::kLru);
  Rank engine(node);
  ASSERT_EQ(engine.Store(Prompt(1, 4)), 4U);
  Keep(engine, Prompt(1, 4), absl::Hours(100), 4);
  Pass(node, absl::Minutes(59));
  EXPECT_EQ(node.TierAt(0).kept_bytes, 4 * kChunkBytes);
  Pass(node, absl::Minutes(1));
  EXPECT_EQ(node.TierAt(0).kept_bytes, 0U);
}

TEST(Keep, OneTenantLeavesAnotherAShare) {
  Node node(64);
  NamespaceSpec other = PlainModel();
  other.tenant = "other";
  Rank greedy(node);
  Rank modest(node, other);
  Keep(greedy, Prompt(1, 30), Seconds(10));
  Keep(modest, Prompt(2, 30), Seconds(10));
  EXPECT_EQ(node.TierAt(0).kept_bytes, (8 + 4) * kChunkBytes);
  Pass(node, Seconds(10));
}

TEST(Keep, ATenantWithAQuotaKeepsAnEighthOfThat) {
  Node node(64);
  node.options.retention.tenants = {{.name = "small", .quotas = {{.percent = 25}}}};
  node.Restart();
  NamespaceSpec model = PlainModel();
  model.tenant = "small";
  Rank engine(node, model);
  Keep(engine, Prompt(1, 16), Seconds(10));
  EXPECT_EQ(node.TierAt(0).kept_bytes, 2 * kChunkBytes);
  Pass(node, Seconds(10));
}

TEST(Keep, AKeptPromptIsWrittenToATierThatIsNotBeingRead) {
  Node node(16, {200});
  Rank engine(node);
  ServeJunk(node, engine, 300);
  ASSERT_EQ(node.TierAt(1).unread_namespaces, 1U);
  const uint64_t written = WrittenChunks(node);
  for (int name = 0; name < 3; ++name) Keep(engine, Prompt(name, 4), Seconds(10));
  node.Drain();
  EXPECT_EQ(WrittenChunks(node), written + 12);
  Pass(node, Seconds(10));
}

}  // namespace
}  // namespace kvloft
