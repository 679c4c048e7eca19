#include <random>

#include "planner/prefill.h"
#include "planner/simulation.h"
#include "tests/support/testing.h"

namespace kvloft::plan {
namespace {

TEST(PrefillCurve, RecoversItsTerms) {
  const PrefillCurve truth{0.03, 8e-5, 1e-9};
  std::vector<PrefillPoint> points;
  for (const uint64_t tokens : {16, 32768, 65536, 131072}) {
    points.push_back({tokens, truth.fixed_seconds + truth.Seconds(0, tokens)});
  }
  const PrefillCurve fit = PrefillCurve::Fit(points);
  EXPECT_NEAR(fit.fixed_seconds, 0.03, 1e-6);
  EXPECT_NEAR(fit.linear_seconds, 8e-5, 1e-9);
  EXPECT_NEAR(fit.quadratic_seconds, 1e-9, 1e-13);
}

TEST(PrefillCurve, HasNoNegativeTermWhateverThePoints) {
  const PrefillCurve concave = PrefillCurve::Fit({{1000, 1.0}, {2000, 1.5}});
  EXPECT_NEAR(concave.fixed_seconds, 0.5, 1e-9);
  EXPECT_EQ(concave.quadratic_seconds, 0);
  for (const PrefillCurve& curve : {PrefillCurve::Fit({{1000, 2.0}, {2000, 1.0}}),
                                    PrefillCurve::Fit({{1000, 1.0}, {1000, 2.0}, {1000, 3.0}})}) {
    EXPECT_GT(curve.Seconds(0, 1), 0);
    EXPECT_GE(curve.fixed_seconds, 0);
  }
}

// Forty conversations at a time, which grow to 70,000 tokens on average.
std::vector<TraceRequest> Conversations() {
  std::mt19937_64 random(1);
  std::vector<std::vector<uint64_t>> talks(40);
  std::vector<TraceRequest> trace;
  while (trace.size() < 2000) {
    std::vector<uint64_t>& ids = talks[random() % talks.size()];
    if (random() % 12 == 0) ids.clear();
    for (uint64_t more = 1 + random() % 20; more > 0; --more) ids.push_back(random());
    trace.push_back({ids.size() * kTraceChunkTokens, ids});
  }
  return trace;
}

TEST(Simulation, TheLongestRunsHitNearlyWhatShortOnesDo) {
  const Deployment deployment{
      .kv = {.bytes_per_token = kKiB, .full_bytes_per_token = kKiB, .rank_bytes_per_token = kKiB},
      .prefill = {.linear_seconds = 1},
      .gpu_kv_bytes = kGiB,
      .memory_bytes = 2 * kGiB,
      .policy = Policy::kLru};
  const std::vector<TraceRequest> trace = Conversations();
  double tokens = 0;
  for (const TraceRequest& request : trace) tokens += request.input_tokens;
  const std::vector<Reuse> reuse = FindReuse(trace);
  const Outcome fine = Simulate(deployment, trace, reuse, {}).scenarios[1];
  const Outcome coarse = Simulate(deployment, trace, reuse, {.max_steps = 1}).scenarios[1];
  ASSERT_GT(fine.memory_tokens / tokens, 0.1);
  EXPECT_NE(coarse.gpu_tokens, fine.gpu_tokens);
  EXPECT_NEAR(coarse.gpu_tokens / tokens, fine.gpu_tokens / tokens, 0.02);
  EXPECT_NEAR(coarse.memory_tokens / tokens, fine.memory_tokens / tokens, 0.02);
}

}  // namespace
}  // namespace kvloft::plan
