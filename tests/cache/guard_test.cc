#include <deque>

#include "tests/cache/node.h"

namespace kvloft {
namespace {

constexpr absl::Duration kTimeout = absl::Seconds(2);

// Two disk tiers with a deadline. Prompt 1 is on both, prompt 2 on the second, none in the pool.
class Guard : public testing::Test {
 protected:
  Guard() {
    const TierConfig config{.name = "disk", .timeout = kTimeout, .admit_all = true};
    node_.options.tiers = {config, config};
    node_.Restart();
    Rank(node_).Store(Prompt(1, 8));
    node_.Drain();
    node_.options.tiers[0].read_only = true;
    node_.Restart();
    Rank(node_).Store(Prompt(2, 8));
    node_.Drain();
    node_.options.tiers[0].read_only = false;
    node_.RestartWithEmptyPool();
    engine_.emplace(node_);
  }

  ~Guard() override {
    for (DiskGates& disk : node_.gates) disk.reads.Open(), disk.writes.Open();
  }

  void Pass(absl::Duration time) {
    for (; time > absl::ZeroDuration(); time -= Cache::kTickInterval) {
      node_.clock.Advance(Cache::kTickInterval);
      node_.cache->Tick();
    }
  }

  // Lets each probe end before the time goes on.
  void PassWhileProbing(absl::Duration time) {
    for (; time > absl::ZeroDuration(); time -= Cache::kTickInterval) {
      Pass(Cache::kTickInterval);
      ASSERT_TRUE(Eventually([&] { return !node_.cache->TierIsBusy(); }));
    }
  }

  Pending StartLoad(int prompt) { return StartLoad(prompt, *engine_); }
  static Pending StartLoad(int prompt, Rank& engine) {
    LoadParams params = engine.LoadOf(engine.Lookup(Prompt(prompt, 8)));
    params.timeout = absl::Hours(1);
    return engine.Start(std::move(params));
  }

  bool Holds(size_t held, const Gate& gate) {
    return Eventually([&] { return gate.held() == held; });
  }

  GuardStats Of(size_t level) const { return node_.TierAt(level).guard; }

  Node node_{64, {512, 512}};
  std::optional<Rank> engine_;
};

TEST_F(Guard, AHungReadGetsTheNextTiersCopyAtTheDeadlineAndLandsInNoOtherChunk) {
  node_.gates[0].reads.Close();
  Pending load = StartLoad(1);
  ASSERT_TRUE(Holds(8, node_.gates[0].reads));
  Pass(kTimeout - Cache::kTickInterval);
  EXPECT_EQ(Of(1).queued_calls, 8U);
  Pass(Cache::kTickInterval);
  ASSERT_EQ(load.Count(), 8U);
  for (uint32_t i = 0; i < 8; ++i) EXPECT_TRUE(engine_->Holds(Prompt(1, 8), i));
  EXPECT_EQ(Of(1).timeouts, 8U);
  EXPECT_EQ(Of(1).stuck_bytes, 8 * kChunkBytes);

  // Every page that can be had, while the reads are still to land.
  const uint32_t taken = engine_->Store(Prompt(3, 64));
  EXPECT_EQ(taken, 56U);
  node_.gates[0].reads.Open();
  ASSERT_TRUE(Eventually([&] { return Of(1).stuck_bytes == 0; }));
  EXPECT_EQ(engine_->Restore(Prompt(3, 64)), taken);
}

TEST_F(Guard, AnOpenBreakerMissesAtOnceBacksOffAndKeepsTheChunksForLater) {
  Gate& reads = node_.gates[1].reads;
  reads.failing = true;
  EXPECT_EQ(engine_->Restore(Prompt(2, 8)), 0U);
  ASSERT_TRUE(Eventually([&] { return Of(2).breaker == Breaker::kOpen && node_.Quiet(); }));
  const int arrivals = reads.arrivals;
  const uint64_t missed = node_.Stats().missed_tokens["tier_down"];
  EXPECT_EQ(engine_->Lookup(Prompt(2, 10)).count, 0U);
  EXPECT_EQ(node_.Stats().missed_tokens["tier_down"], missed + 8 * kChunkTokens);
  EXPECT_EQ(engine_->Store(Prompt(2, 10)), 10U);
  node_.Drain();
  EXPECT_EQ(node_.TierAt(2).dropped_chunks["tier_down"], 2U);
  EXPECT_EQ(reads.arrivals, arrivals);

  PassWhileProbing(absl::Seconds(20));
  EXPECT_EQ(reads.arrivals - arrivals, 8);  // After 0.25, 0.5, 1 and 2 s, and then every 4 s.
  EXPECT_FALSE(node_.TierAt(2).state.healthy);
  reads.failing = false;
  PassWhileProbing(absl::Seconds(4));
  EXPECT_TRUE(node_.TierAt(2).state.healthy);
  EXPECT_EQ(Of(2).trips, 1U);
  EXPECT_EQ(node_.TierAt(2).state.chunks, 16U);
}

TEST_F(Guard, OneErrorCostsOneLoadAndAStoreReplacesTheChunk) {
  const std::vector<Key> head = Prompt(2, 1);
  node_.gates[1].reads.failing = true;
  EXPECT_EQ(engine_->Restore(head), 0U);
  ASSERT_TRUE(Eventually([&] { return node_.Quiet(); }));
  EXPECT_EQ(Of(2).breaker, Breaker::kClosed);
  EXPECT_EQ(node_.TierAt(2).state.chunks, 16U);
  EXPECT_EQ(engine_->Store(head), 1U);
  node_.Drain();
  EXPECT_EQ(node_.TierAt(2).written_bytes, kChunkBytes);
}

TEST_F(Guard, WaitingInLineIsNoFaultButBeingLeftBehindIs) {
  Gate& reads = node_.gates[1].reads;
  reads.Close();
  Pending load = StartLoad(2);
  ASSERT_TRUE(Holds(8, reads));
  const auto release = [&](size_t index) {
    const uint64_t queued = Of(2).queued_calls;
    reads.Release(index);
    ASSERT_TRUE(Eventually([&] { return Of(2).queued_calls < queued; }));
  };
  for (int i = 0; i < 4; ++i) {
    Pass(kTimeout * 0.75);
    release(0);
  }
  Pass(kTimeout * 0.75);
  EXPECT_EQ(Of(2).trips, 0U);
  release(1);
  Pass(kTimeout * 0.25);
  EXPECT_EQ(Must(load.Wait()).reason, "tier_down");
  EXPECT_EQ(Of(2).timeouts, 3U);
}

TEST_F(Guard, TimeInWhichTheDaemonStoodStillIsNotTheTiersFault) {
  node_.gates[1].reads.Close();
  Pending load = StartLoad(2);
  ASSERT_TRUE(Holds(8, node_.gates[1].reads));
  node_.clock.Advance(10 * kTimeout);
  node_.cache->Tick();
  node_.gates[1].reads.Open();
  EXPECT_EQ(load.Count(), 8U);
}

TEST_F(Guard, HungWritesEndTheDrainLeaveReadsAloneAndAreNotPiledUp) {
  Gate& writes = node_.gates[1].writes;
  writes.Close();
  ASSERT_EQ(engine_->Store(Prompt(3, 20)), 20U);
  ASSERT_TRUE(Holds(8, writes));
  Pass(kTimeout);
  node_.Drain();
  EXPECT_EQ(Of(2).breaker, Breaker::kOpenForWrites);
  EXPECT_EQ(node_.TierAt(2).dropped_chunks["tier_down"], 20U);
  EXPECT_EQ(engine_->Restore(Prompt(2, 8)), 8U);
  // A probe would succeed, since it takes another way to the drive.
  const int reads = node_.gates[1].reads.arrivals;
  Pass(absl::Seconds(20));
  engine_->Store(Prompt(4, 8));
  node_.Drain();
  EXPECT_EQ(node_.gates[1].reads.arrivals, reads);
  EXPECT_EQ(writes.held(), 8U);

  writes.Open();
  PassWhileProbing(absl::Seconds(5));
  ASSERT_EQ(engine_->Store(Prompt(3, 21), 20), 1U);
  node_.Drain();
  EXPECT_EQ(node_.TierAt(2).state.chunks, 16U + 21U);
}

TEST_F(Guard, AHungTierPinsAQuarterOfThePoolAndNoOtherTierWaitsForIt) {
  for (int prompt = 10; prompt < 18; ++prompt) {
    engine_->Store(Prompt(prompt, 8));
    node_.Drain();
  }
  node_.RestartWithEmptyPool();
  engine_.emplace(node_);
  node_.gates[0].reads.Close();
  std::deque<Rank> engines;  // Loads that run side by side must not share blocks.
  std::vector<Pending> loads;
  for (int prompt = 10; prompt < 18; ++prompt) {
    loads.push_back(StartLoad(prompt, engines.emplace_back(node_)));
  }
  ASSERT_TRUE(Holds(16, node_.gates[0].reads));

  // With the rest of the pool leased, the only room that could come free is the hung tier's.
  Rank other(node_);
  node_.gates[0].writes.failing = node_.gates[1].writes.failing = true;
  ASSERT_EQ(other.Store(Prompt(3, 48)), 48U);
  const LookupResult lease = other.Lookup(Prompt(3, 48));
  EXPECT_EQ(other.Restore(Prompt(2, 8)), 8U);
  EXPECT_EQ(node_.gates[0].reads.held(), 16U);
  node_.cache->Release(*lease.lease);

  Pass(kTimeout);
  for (Pending& load : loads) EXPECT_EQ(load.Count(), 8U);
}

TEST_F(Guard, TheFirstProbeDecidesHowATierStarts) {
  node_.gates[0].reads.failing = true;
  node_.gates[1].reads.Close();
  const auto outcomes = node_.cache->ProbeTiers([&] { return Of(1).trips > 0; });
  ASSERT_EQ(outcomes.size(), 2U);
  EXPECT_EQ(outcomes[1], std::nullopt);
  EXPECT_EQ(Of(1).breaker, Breaker::kOpen);
  EXPECT_FALSE(node_.TierAt(2).state.healthy);
  EXPECT_EQ(Of(2).breaker, Breaker::kClosed);
  Pass(4 * kTimeout);
  EXPECT_EQ(Of(2).breaker, Breaker::kOpen);
  node_.gates[1].reads.Open();
  EXPECT_TRUE(Eventually([&] { return node_.TierAt(2).state.healthy; }));
}

TEST_F(Guard, AWriteThatWaitsForItsStoresCopyIsNotOverdue) {
  engine_->Compute(Prompt(3, 4));
  engine_->copies->Close();
  Pending store = engine_->Start(engine_->StoreOf(Prompt(3, 4)));
  ASSERT_TRUE(Eventually([&] { return engine_->copies->held() == 2; }));
  EXPECT_EQ(node_.TierAt(1).backlog_bytes, 4 * kChunkBytes);
  Pass(2 * kTimeout);
  engine_->copies->Open();
  EXPECT_EQ(store.Count(), 4U);
  node_.Drain();
  EXPECT_EQ(node_.TierAt(1).guard.timeouts, 0U);
  EXPECT_EQ(node_.TierAt(1).written_bytes, 4 * kChunkBytes);
}

}  // namespace
}  // namespace kvloft
