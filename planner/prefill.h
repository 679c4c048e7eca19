// Models and measures the time that an engine takes to compute a prompt, as a function of its
// length.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "workload/completions.h"

namespace kvloft::plan {

// The time to first token of a prompt that no cache has, on an idle engine.
struct PrefillPoint {
  uint64_t tokens = 0;
  double seconds = 0;
};

// The curve is fixed + linear * tokens + quadratic * tokens^2, with no negative coefficient.
struct PrefillCurve {
  // Fits the curve by non-negative least squares on the relative error, with no more terms than
  // points. There must be at least one point.
  static PrefillCurve Fit(absl::Span<const PrefillPoint> points);

  // Returns the time for the tokens from `begin` to `end`, without the fixed part.
  double Seconds(double begin, double end) const {
    return (end - begin) * (linear_seconds + quadratic_seconds * (end + begin));
  }

  double fixed_seconds = 0;
  double linear_seconds = 0;
  double quadratic_seconds = 0;
};

// Measures the median time at several lengths, up to `longest_tokens` or the server's limit.
absl::StatusOr<std::vector<PrefillPoint>> MeasurePrefill(const CompletionServer& server,
                                                         uint64_t longest_tokens);

}  // namespace kvloft::plan
