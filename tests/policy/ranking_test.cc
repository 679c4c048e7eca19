#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "server/policy/eviction_order.h"
#include "tests/policy/workloads.h"

namespace kvloft {
namespace {

double HitRate(Policy policy, uint64_t chunks, const Requests& requests) {
  return Simulation(policy, chunks).HitRate(requests);
}

class EveryPolicy : public testing::TestWithParam<const char*> {
 protected:
  const Policy policy_ = *PolicyNamed(GetParam());
};
INSTANTIATE_TEST_SUITE_P(EvictionOrder, EveryPolicy, testing::ValuesIn(kPolicyNames));

TEST_P(EveryPolicy, EvictsATailBeforeItsHead) {
  Simulation cache(policy_, 10);
  cache.Play(ChainOf(1, 10));
  cache.Play(ChainOf(2, 3));
  EXPECT_EQ(cache.Play(ChainOf(1, 10)), 7U);
}

TEST_P(EveryPolicy, KeepsTheHeadOfAChainThatIsLongerThanTheTier) {
  Simulation cache(policy_, 10);
  cache.Play(ChainOf(1, 25));
  EXPECT_EQ(cache.Play(ChainOf(1, 25)), 10U);
}

TEST_P(EveryPolicy, ASimulatedChunkTakesTheRoomThatItCameWith) {
  SimulatedTier tier(policy_, 10);
  tier.Store({{.hash = 1, .size = 8}}, {});
  tier.Store({{.hash = 1, .size = 2}, {.hash = 2, .position = 1, .size = 3}}, {});
  EXPECT_TRUE(tier.Contains(1));
  EXPECT_FALSE(tier.Contains(2));
}

TEST_P(EveryPolicy, AlwaysFindsAVictimThatIsNotInUseIfThereIsOne) {
  struct Chunk : EvictionNode {
    bool held = false;
    bool pinned = false;
  };
  const auto pinned = [](const EvictionNode& chunk) {
    return static_cast<const Chunk&>(chunk).pinned;
  };
  const auto evictable = [](const Chunk& chunk) { return chunk.held && !chunk.pinned; };
  std::vector<Chunk> chunks(120);
  const std::unique_ptr<EvictionOrder> ranking = EvictionOrder::Create(policy_, 60);
  ReusePredictor predictor;
  std::mt19937 random(5);
  int victims = 0;
  int refusals = 0;
  for (int step = 0; step < 3000; ++step) {
    const size_t talk = random() % 20;
    const Hashes hashes = ChainOf(talk, 1 + random() % 6);
    const Access use = predictor.Begin(hashes);
    ranking->Advance(use);
    for (size_t at = hashes.size(); at-- > 0;) {
      Chunk& chunk = chunks[6 * talk + at];
      if (!std::exchange(chunk.held, true)) ranking->Add(chunk, hashes[at]);
      ranking->Touch(chunk, use, at);
    }
    for (Chunk& chunk : chunks) chunk.pinned = static_cast<int>(random() % 20) <= step % 20;
    for (int i = 0; i < 3; ++i) {
      auto* victim = static_cast<Chunk*>(ranking->Victim(pinned));
      ASSERT_TRUE(victim != nullptr ? evictable(*victim) : std::ranges::none_of(chunks, evictable));
      ++(victim != nullptr ? victims : refusals);
      if (victim == nullptr) break;
      ranking->Evict(*victim, victim - chunks.data());
      victim->held = false;
    }
  }
  EXPECT_GT(victims, 1000);
  EXPECT_GT(refusals, 100);
}

TEST_P(EveryPolicy, ALongStoreIsNotSearchedAgainForEachOfItsChunks) {
  constexpr size_t kChunks = 2000;
  std::vector<EvictionNode> chunks(2 * kChunks);
  const std::unique_ptr<EvictionOrder> ranking = EvictionOrder::Create(policy_, kChunks);
  for (size_t at = 0; at < kChunks; ++at) {
    ranking->Add(chunks[at], at);
    for (const uint32_t request : {1, 2}) ranking->Touch(chunks[at], {.request = request}, 0);
  }
  size_t questions = 0;
  const auto being_stored = [&](const EvictionNode& chunk) {
    ++questions;
    return &chunk >= &chunks[kChunks];
  };
  for (size_t at = kChunks; at < chunks.size(); ++at) {
    EvictionNode* victim = ranking->Victim(being_stored);
    ASSERT_NE(victim, nullptr);
    ranking->Evict(*victim, victim - chunks.data());
    ranking->Add(chunks[at], at << 32);
  }
  EXPECT_LT(questions, 40 * kChunks);
}

TEST(Arc, AScanDoesNotFlushWhatTwoRequestsHaveUsed) {
  Simulation cache(Policy::kArc, 40);
  for (const int name : {1, 2, 1}) cache.Play(ChainOf(name, 10));
  for (int name = 10; name < 30; ++name) cache.Play(ChainOf(name, 10));
  EXPECT_EQ(cache.Play(ChainOf(1, 10)), 10U);
  EXPECT_EQ(cache.Play(ChainOf(2, 10)), 0U);
}

TEST(Arc, MakesRoomForNewChunksWhenTheyComeBackTooLate) {
  Simulation cache(Policy::kArc, 100);
  cache.HitRate(Loop(7, 21));
  // Each comes back once, after more new chunks than the old favourites leave room for.
  Requests pairs;
  for (int name = 100; name < 200; name += 2) {
    for (const int offset : {0, 1, 0, 1}) pairs.push_back(ChainOf(name + offset, 20));
  }
  EXPECT_GT(cache.HitRate(pairs), 0.45);
}

TEST(Adaptive, IsLruUntilItHasLearned) {
  const Requests few = Conversations(60);
  EXPECT_EQ(HitRate(Policy::kAdaptive, 50, few), HitRate(Policy::kLru, 50, few));
}

TEST(Adaptive, KeepsAPartOfALoopThatLruLosesWhole) {
  const Requests loop = Loop(100, 3000);
  EXPECT_EQ(HitRate(Policy::kLru, 500, loop), 0);
  EXPECT_GT(HitRate(Policy::kAdaptive, 500, loop), 0.4);
}

TEST(Adaptive, BeatsBothOthersWhenConversationsOutgrowTheTierAndLeavesNoOrphan) {
  for (const size_t rewritten : {0, 2}) {
    const Requests talks = Conversations(4000, rewritten);
    Simulation adaptive(Policy::kAdaptive, 500);
    EXPECT_GT(
        adaptive.HitRate(talks),
        std::max(HitRate(Policy::kLru, 500, talks), HitRate(Policy::kArc, 500, talks)) + 0.03);
    EXPECT_EQ(adaptive.orphans, 0U);
  }
}

TEST(Adaptive, WhatHangsOnAHeadGoesBeforeItWhateverTheForecastSays) {
  constexpr Kind kWorthless = 1;
  Forecast forecast{std::vector<ByAge>(2)};
  forecast.worth[kUnknownKind].fill(1);
  Access use{.forecast = std::make_shared<const Forecast>(forecast)};
  for (const uint32_t shared_end : {0, 4}) {
    SimulatedTier tier(Policy::kAdaptive, 10);
    const auto store = [&](const Hashes& chain, Kind kind, uint32_t shared) {
      use.request = use.time = use.time + 1;
      use.own_kind = use.shared_kind = kind;
      use.shared_end = shared;
      tier.Store(ChunksOf(chain), use);
    };
    store(ChainOf(1, 10), kUnknownKind, 0);
    store(ChainOf(1, 4), kWorthless, shared_end);
    store(ChainOf(2, 3), kUnknownKind, 0);
    EXPECT_EQ(tier.Lookup(ChunksOf(ChainOf(1, 10)), use), 7U) << shared_end;
  }
}

TEST(Adaptive, IsCloseToLruWhereLruIsBest) {
  const Requests requests = Recency(6000);
  for (const uint64_t chunks : {300, 3000}) {
    EXPECT_GT(HitRate(Policy::kAdaptive, chunks, requests),
              HitRate(Policy::kLru, chunks, requests) - 0.02);
  }
}

TEST(Adaptive, IsCloseToLruAgainAfterALoopHasEnded) {
  Simulation cache(Policy::kAdaptive, 500);
  cache.HitRate(Loop(100, 20000));
  const Requests requests = Recency(12000);
  cache.HitRate({requests.begin(), requests.begin() + 8000});
  const Requests later(requests.begin() + 8000, requests.end());
  EXPECT_GT(cache.HitRate(later), HitRate(Policy::kLru, 500, later) - 0.02);
}

TEST(Adaptive, KeepsTheLatestOfVeryManyTinyRequests) {
  constexpr uint64_t kChunks = 50'000;
  Simulation cache(Policy::kAdaptive, kChunks);
  for (uint64_t name = 0; name < 2 * kChunks; ++name) cache.Play(ChainOf(name, 1));
  uint64_t held = 0;
  for (uint64_t name = kChunks; name < 2 * kChunks; ++name) {
    held += cache.tier.Contains(ChainOf(name, 1)[0]);
  }
  EXPECT_GT(held, kChunks / 10 * 9);
}

}  // namespace
}  // namespace kvloft
