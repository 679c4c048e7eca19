#include "planner/prefill.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <optional>
#include <random>

#include "common/status.h"
#include "workload/progress.h"

namespace kvloft::plan {
namespace {

constexpr size_t kTerms = 3;
constexpr size_t kRounds = 3;
constexpr uint64_t kShortestTokens = 16;

using Terms = std::array<double, kTerms>;

// Returns one row of the regression: each power of the length, divided by the time so that errors
// are relative.
Terms Row(const PrefillPoint& point) {
  const auto tokens = static_cast<double>(point.tokens);
  return {1 / point.seconds, tokens / point.seconds, tokens * tokens / point.seconds};
}

// Solves least squares for the terms whose bits are set in `used`, by Gauss-Jordan elimination of
// the normal equations. Returns nothing if a coefficient comes out negative.
std::optional<Terms> Solve(absl::Span<const PrefillPoint> points, unsigned used) {
  std::array<Terms, kTerms> left{};
  Terms right{};
  for (const PrefillPoint& point : points) {
    Terms row = Row(point);
    for (size_t i = 0; i < kTerms; ++i) row[i] *= used >> i & 1;
    for (size_t i = 0; i < kTerms; ++i) {
      for (size_t j = 0; j < kTerms; ++j) left[i][j] += row[i] * row[j];
      right[i] += row[i];
    }
  }
  for (size_t i = 0; i < kTerms; ++i) {
    if ((used >> i & 1) == 0) left[i][i] = 1;
    for (size_t other = 0; other < kTerms; ++other) {
      if (other == i) continue;
      const double factor = left[other][i] / left[i][i];
      for (size_t j = 0; j < kTerms; ++j) left[other][j] -= factor * left[i][j];
      right[other] -= factor * right[i];
    }
  }
  for (size_t i = 0; i < kTerms; ++i) {
    right[i] /= left[i][i];
    if (!std::isfinite(right[i]) || right[i] < 0) return std::nullopt;
  }
  return right;
}

double SquaredError(absl::Span<const PrefillPoint> points, const Terms& terms) {
  double sum = 0;
  for (const PrefillPoint& point : points) {
    const Terms row = Row(point);
    sum += std::pow(row[0] * terms[0] + row[1] * terms[1] + row[2] * terms[2] - 1, 2);
  }
  return sum;
}

}  // namespace

PrefillCurve PrefillCurve::Fit(absl::Span<const PrefillPoint> points) {
  constexpr double kRoundingError = 1e-12;
  Terms best{};
  double least = std::numeric_limits<double>::infinity();
  for (const unsigned used : {0b010U, 0b110U, 0b011U, 0b111U, 0b101U, 0b100U}) {
    const size_t count = std::popcount(used);
    const std::optional<Terms> terms = count <= points.size() ? Solve(points, used) : std::nullopt;
    if (!terms || SquaredError(points, *terms) + kRoundingError >= least) continue;
    best = *terms;
    least = SquaredError(points, best);
  }
  return {best[0], best[1], best[2]};
}

absl::StatusOr<std::vector<PrefillPoint>> MeasurePrefill(const CompletionServer& server,
                                                         uint64_t longest_tokens) {
  if (const auto limit = server.max_tokens()) longest_tokens = std::min(longest_tokens, *limit - 1);
  longest_tokens = std::max(longest_tokens, 8 * kShortestTokens);
  const std::array lengths = {kShortestTokens, longest_tokens / 4, longest_tokens / 2,
                              longest_tokens};
  std::array<std::vector<double>, lengths.size()> seconds;
  std::random_device fresh;  // Random seeds ensure that no cache has seen a prompt.
  ProgressBar progress("Timing prefill", kRounds * lengths.size());
  // Taking the median discards a slow first round, which warms the engine up.
  for (size_t done = 0; done < kRounds * lengths.size(); ++done) {
    progress.Show(done);
    std::vector<uint32_t> prompt;
    AppendRandomTokens(fresh(), lengths[done % lengths.size()], prompt);
    KVLOFT_ASSIGN_OR_RETURN(const Completion completion, server.Complete(prompt, 1));
    seconds[done % lengths.size()].push_back(absl::ToDoubleSeconds(completion.first_token));
  }
  std::vector<PrefillPoint> points;
  for (size_t i = 0; i < lengths.size(); ++i) {
    std::ranges::sort(seconds[i]);
    points.push_back({lengths[i], seconds[i][kRounds / 2]});
  }
  return points;
}

}  // namespace kvloft::plan
