// `adaptive` stays close to LRU when what it has learned stops being true.
#include <gtest/gtest.h>

#include <cstdint>
#include <limits>
#include <random>
#include <utility>
#include <vector>

#include "server/policy/shadow_lru.h"
#include "tests/policy/workloads.h"

namespace kvloft {
namespace {

// Traffic in phases, each of which has a new set of documents of 10 chunks.
class Phases {
 public:
  enum class Order { kCircle, kShuffledRounds, kRandom };

  Phases& Add(Order order, size_t documents, size_t requests) {
    std::vector<uint64_t> names(documents);
    for (uint64_t& name : names) name = next_name_++;
    for (size_t i = 0; i < requests; ++i) {
      const size_t at = order == Order::kRandom ? random_() % documents : i % documents;
      if (order == Order::kShuffledRounds) {
        std::swap(names[at], names[at + random_() % (documents - at)]);
      }
      requests_.push_back(ChainOf(names[at], 10));
    }
    return *this;
  }

  const Requests& requests() const { return requests_; }

 private:
  std::mt19937 random_{7};
  uint64_t next_name_ = 0;
  Requests requests_;
};

void ExpectWithinAPointOfLru(const Phases& phases, const std::vector<uint64_t>& sizes) {
  for (const uint64_t chunks : sizes) {
    EXPECT_GT(Simulation(Policy::kAdaptive, chunks).HitRate(phases.requests()),
              Simulation(Policy::kLru, chunks).HitRate(phases.requests()) - 0.01)
        << chunks << " chunks";
  }
}

TEST(ShiftingTraffic, TheWorkingSetGrowsAndShrinks) {
  Phases phases;
  for (int i = 0; i < 8; ++i) {
    phases.Add(Phases::Order::kShuffledRounds, 70, 250);
    phases.Add(Phases::Order::kShuffledRounds, 210, 250);
  }
  ExpectWithinAPointOfLru(phases, {750, 1000});
}

TEST(ShiftingTraffic, LoopsAlternateWithRandomReuse) {
  Phases phases;
  for (int i = 0; i < 3; ++i) {
    phases.Add(Phases::Order::kCircle, 33, 750).Add(Phases::Order::kRandom, 33, 750);
  }
  ExpectWithinAPointOfLru(phases, {350, 500});
}

TEST(ShiftingTraffic, ALargeTierIsJudgedByASample) {
  Phases phases;
  for (const size_t documents : {1200, 350, 1200, 350}) {
    phases.Add(Phases::Order::kShuffledRounds, documents, 1700);
  }
  ExpectWithinAPointOfLru(phases, {3800});
}

TEST(ShiftingTraffic, AdaptiveGainsAgainAfterTheLossesOfAShift) {
  Simulation cache(Policy::kAdaptive, 500);
  Phases phases;
  phases.Add(Phases::Order::kCircle, 100, 2000).Add(Phases::Order::kCircle, 40, 500);
  cache.HitRate(phases.Add(Phases::Order::kCircle, 80, 1200).requests());
  const Requests last_rounds(phases.requests().end() - 400, phases.requests().end());
  EXPECT_GT(cache.HitRate(last_rounds), 0.5);
}

TEST(ChangeDetector, IsSilentOnSteadyTrafficAndNoticesAWorkingSetThatHasEnded) {
  ReusePredictor predictor;
  Access use;
  for (const Hashes& request : Conversations(4000)) use = predictor.Begin(request);
  EXPECT_EQ(use.forecast->changes, 0U);
  for (uint64_t name = 0; name < 64; ++name) use = predictor.Begin(ChainOf(name, 10));
  EXPECT_EQ(use.forecast->changes, 1U);
}

// A full tier of 100 chunks, of which chunk i was last used at tick i + 1.
class ShadowOfAFullTier : public testing::Test {
 protected:
  ShadowOfAFullTier() {
    while (now_ < 100) AddNext();
  }

  void AddNext() {
    shadow_.Add(chunks_[now_], now_, now_ + 1);
    ++now_;
  }
  // Each new chunk evicts the newest before it, which is as far from LRU as can be.
  int DepartUntilLimited() {
    int ghosts = 0;
    for (; ghosts < 90 && shadow_.LatestEvictable() == std::numeric_limits<Tick>::max(); ++ghosts) {
      AddNext();
      shadow_.Evict(chunks_[now_ - 2]);
    }
    return ghosts;
  }

  std::vector<EvictionNode> chunks_{1000};
  ShadowLru shadow_;
  Tick now_ = 0;
};

TEST_F(ShadowOfAFullTier, AtItsLimitOnlyWhatLruWouldNotHoldMayGo) {
  const int ghosts = DepartUntilLimited();
  EXPECT_NEAR(ghosts, 23, 1);
  EXPECT_EQ(shadow_.LatestEvictable(), static_cast<Tick>(ghosts) + 1);
}

TEST_F(ShadowOfAFullTier, WinsRaiseTheLimitUntilTheyAreForgotten) {
  DepartUntilLimited();
  for (int i = 0; i < 10; ++i) shadow_.Touch(chunks_[i], now_);
  EXPECT_EQ(shadow_.LatestEvictable(), std::numeric_limits<Tick>::max());
  shadow_.ForgetWins();
  EXPECT_LT(shadow_.LatestEvictable(), now_);
}

TEST_F(ShadowOfAFullTier, LossesLeaveNothingButLru) {
  const int ghosts = DepartUntilLimited();
  for (int i = 0; i < ghosts; ++i) {
    shadow_.Add(chunks_[99 + i], 99 + i, now_);
    shadow_.Evict(chunks_[i]);
  }
  EXPECT_EQ(DepartUntilLimited(), 0);
}

}  // namespace
}  // namespace kvloft
