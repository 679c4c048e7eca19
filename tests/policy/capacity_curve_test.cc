#include <gtest/gtest.h>

#include "server/policy/hit_ratio_curve.h"
#include "tests/policy/workloads.h"

namespace kvloft {
namespace {

constexpr uint32_t kChunkSize = 4;

// Sixteen keys for each, so that the tiers are large enough to be sampled.
Requests Finer(Requests requests) {
  for (Hashes& request : requests) {
    Hashes finer;
    for (const uint64_t hash : request) finer = ChainOf(hash, 16, std::move(finer));
    request = std::move(finer);
  }
  return requests;
}

class Curve : public testing::TestWithParam<const char*> {};
INSTANTIATE_TEST_SUITE_P(EveryPolicy, Curve, testing::ValuesIn(kPolicyNames));

TEST_P(Curve, IsWithinTwoPointsOfAFullSimulationOfEachSize) {
  constexpr uint64_t kChunks = 6000;
  const Policy policy = *PolicyNamed(GetParam());
  const Requests requests = Finer(Conversations(1500));
  Simulation real(policy, kChunks);
  HitRatioCurve curve(policy, kChunks * kChunkSize);
  for (const Hashes& request : requests) {
    std::vector<CurveChunk> chunks;
    for (const uint64_t hash : request) {
      chunks.push_back({hash, kChunkSize, real.predictor.FateOf(hash) == Fate::kStored});
    }
    const size_t hits = real.Play(request);
    real.predictor.SetFate(request, Fate::kStored);
    const Access use = real.predictor.Recall(request);
    curve.Lookup({chunks, kChunkSize, use}, 0, hits, 256);
    if (hits < request.size()) curve.Store({chunks, kChunkSize, use});
  }
  const std::vector<CurvePoint> points = curve.Points();
  EXPECT_GT(points.back().hit_rate, points.front().hit_rate + 0.3);
  for (const CurvePoint& point : points) {
    EXPECT_EQ(point.capacity, point.scale * kChunks * kChunkSize);
    EXPECT_NEAR(point.hit_rate, Simulation(policy, point.capacity / kChunkSize).HitRate(requests),
                0.02)
        << point.scale;
  }
}

TEST(HitRatioCurve, ASmallerTierWouldHaveStoredWhatTheRealOneHit) {
  HitRatioCurve curve(Policy::kLru, 20);
  const Access use;
  const auto chunks_of = [](uint64_t name) {
    std::vector<CurveChunk> chunks;
    for (const uint64_t hash : ChainOf(name, 10)) chunks.push_back({hash, 1, true});
    return chunks;
  };
  for (const uint64_t name : {1, 2}) curve.Store({chunks_of(name), 1, use});
  for (int i = 0; i < 4; ++i) curve.Lookup({chunks_of(1), 1, use}, 0, 10, 1);
  EXPECT_EQ(curve.Points()[0].hit_rate, 0.75);
  EXPECT_EQ(curve.Points()[1].hit_rate, 1);
}

}  // namespace
}  // namespace kvloft
