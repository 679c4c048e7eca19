// What a tier is measured to do, and what is restored from it.

#include <gmock/gmock.h>

#include <algorithm>
#include <cstdio>
#include <numeric>
#include <vector>

#include "server/policy/restore_choice.h"
#include "tests/policy/simulated_serving.h"

namespace kvloft {
namespace {

using absl::Milliseconds;
using absl::Seconds;

constexpr uint64_t kMegabyte = 1'000'000;

class MeterTest : public testing::Test {
 protected:
  // Reads that begin together, on a tier that serves `at_once` of them in each `time`.
  void Burst(int reads, int at_once, absl::Duration time, bool delivered = true) {
    std::vector<ReadMeter::Read> begun(reads);
    for (ReadMeter::Read& read : begun) read = meter_.Begin(kMegabyte, now_);
    for (int i = 0; i < reads; ++i) {
      if (i % at_once == 0) now_ += time;
      meter_.End(begun[i], delivered, now_);
    }
  }
  ReadSpeed Speed() const { return meter_.Speed(now_); }

  ReadMeter meter_;
  absl::Time now_ = absl::UnixEpoch();
};

TEST_F(MeterTest, TellsATierThatQueuesFromOneThatIsOnlyFarAway) {
  Burst(20, 20, Milliseconds(100));
  EXPECT_EQ(Speed().latency, Milliseconds(100));
  EXPECT_FALSE(Speed().bandwidth_is_limit);

  for (int i = 0; i < 10; ++i) Burst(20, 2, Milliseconds(100));
  EXPECT_EQ(Speed().latency, Milliseconds(100));
  EXPECT_TRUE(Speed().bandwidth_is_limit);
  EXPECT_NEAR(Speed().bytes_per_second, 20e6, 6e6);
}

TEST_F(MeterTest, OneProbeShowsThatATierHasRecovered) {
  Burst(20, 2, Seconds(1));
  Burst(8, 2, Milliseconds(10));
  EXPECT_EQ(Speed().latency, Milliseconds(10));
  EXPECT_NEAR(Speed().bytes_per_second, 200e6, 1e6);
}

TEST_F(MeterTest, AReadThatHangsCountsBeforeItEndsAndAQuickFailureNever) {
  Burst(1, 1, Milliseconds(100));
  Burst(1, 1, Milliseconds(1), false);
  EXPECT_EQ(Speed().latency, Milliseconds(100));
  meter_.Begin(kMegabyte, now_);
  now_ += Seconds(3);
  EXPECT_EQ(Speed().latency, Seconds(3));
}

TEST_F(MeterTest, ProbesTakeATenthOfAnIdleTiersTimeAtMost) {
  Burst(1, 1, Milliseconds(500));
  int probes = 0;
  for (int i = 0; i < 1020; ++i) probes += meter_.TakeProbe(now_ += Milliseconds(100));
  EXPECT_EQ(probes, 20);
  meter_.Begin(kMegabyte, now_);
  EXPECT_FALSE(meter_.TakeProbe(now_ + Seconds(60)));
}

// A chunk is a megabyte, and takes 10 ms to compute.
class ChoiceTest : public testing::Test {
 protected:
  static TierToRead Tier(absl::Duration latency, double bytes_per_second = 0) {
    return {{latency, bytes_per_second, bytes_per_second > 0}, 64 * kMegabyte, 256};
  }

  void Add(uint32_t tier, uint32_t begin, uint32_t end, uint32_t window_chunks = 0) {
    for (uint32_t position = begin; position < end; ++position) {
      chunks_.push_back({position, window_chunks, tier, kMegabyte});
    }
  }

  uint32_t Choose(const std::vector<uint32_t>& boundaries) {
    std::ranges::sort(chunks_, {}, &ChunkToRead::position);
    return ChooseRestore({0, 100, boundaries, chunks_, tiers_}, prefill_);
  }

  uint32_t ChooseUpTo(uint32_t end) {
    std::vector<uint32_t> boundaries(end);
    std::iota(boundaries.begin(), boundaries.end(), 1);
    return Choose(boundaries);
  }

  std::vector<TierToRead> tiers_;
  std::vector<ChunkToRead> chunks_;
  PrefillCost prefill_{.seconds_per_token = 100e-6};
};

TEST_F(ChoiceTest, ALatencyIsWorthItsWaitOnlyForALongPrompt) {
  tiers_ = {Tier(Milliseconds(205))};
  Add(0, 0, 80);
  EXPECT_EQ(ChooseUpTo(20), 0U);
  EXPECT_EQ(ChooseUpTo(21), 21U);
  EXPECT_EQ(ChooseUpTo(80), 64U) << "a second window is not worth 16 chunks";
  prefill_.seconds_per_token_pair = 10e-9;
  EXPECT_EQ(ChooseUpTo(80), 80U);
}

TEST_F(ChoiceTest, ATierThatWasNeverMeasuredIsRestoredFrom) {
  tiers_ = {Tier({})};
  Add(0, 0, 10);
  prefill_ = {};
  EXPECT_EQ(ChooseUpTo(10), 10U);
}

TEST_F(ChoiceTest, AHitEndsWhereItsSlowTierBeginsUnlessThePoolHasMuchBehindThat) {
  tiers_ = {Tier(Milliseconds(1), 1e9), Tier(Seconds(1))};
  Add(0, 0, 10);
  Add(1, 10, 20);
  EXPECT_EQ(ChooseUpTo(100), 10U);
  EXPECT_EQ(ChooseUpTo(120), 120U);
}

TEST_F(ChoiceTest, AQueueCountsButNotTheSameChunksTwice) {
  tiers_ = {Tier(Milliseconds(1), 200e6)};
  Add(0, 0, 10);
  EXPECT_EQ(ChooseUpTo(10), 10U);
  tiers_[0].speed.queued_bytes = 15 * kMegabyte;
  EXPECT_EQ(ChooseUpTo(10), 0U);
  for (ChunkToRead& chunk : chunks_) chunk.queued = true;
  EXPECT_EQ(ChooseUpTo(10), 10U);
}

TEST_F(ChoiceTest, OnASaturatedEngineASlowRestoreWins) {
  tiers_ = {Tier(Milliseconds(450))};
  Add(0, 0, 10);
  EXPECT_EQ(ChooseUpTo(10), 0U);
  prefill_.waiting_requests = 4;
  EXPECT_EQ(ChooseUpTo(10), 10U);
  prefill_ = {.seconds_per_token = 100e-6, .busy_share = 1};
  EXPECT_EQ(ChooseUpTo(10), 10U);
}

TEST_F(ChoiceTest, EachBoundaryPaysForItsOwnStateOnly) {
  tiers_ = {Tier(Seconds(1))};
  Add(0, 3, 4, 1);
  Add(0, 11, 12, 1);
  EXPECT_EQ(Choose({4, 8, 12}), 8U);
}

// Prints the table of docs/restoring.md.
TEST(SimulatedServing, MeanTtftIsWithinFivePercentOfTheBetterOfAlwaysAndNever) {
  for (const int read_ms : {14, 451, 1133}) {
    for (const uint32_t chunk_tokens : {64, 256}) {
      for (const double load : {0.05, 0.6, 1.5}) {
        const Serving serving{Milliseconds(read_ms), chunk_tokens, load, 400};
        const double always = absl::ToDoubleSeconds(MeanTtft(serving, Restore::kAlways));
        const double never = absl::ToDoubleSeconds(MeanTtft(serving, Restore::kNever));
        const double chosen = absl::ToDoubleSeconds(MeanTtft(serving, Restore::kAuto));
        std::printf("| %d ms | %u | %.2f | %.2f | %.2f | %.2f | %.2f |\n", read_ms, chunk_tokens,
                    load, always, never, chosen, chosen / std::min(always, never));
        EXPECT_LE(chosen, 1.05 * std::min(always, never));
      }
    }
  }
}

}  // namespace
}  // namespace kvloft
