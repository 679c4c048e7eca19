// The time that an engine takes to compute a prompt, by its length.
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

// fixed + linear * tokens + quadratic * tokens^2, with no negative term.
struct PrefillCurve {
  // The least relative error, with no more terms than points. There must be one.
  static PrefillCurve Fit(absl::Span<const PrefillPoint> points);

  // For the tokens from `begin` to `end`, without the fixed part.
  double Seconds(double begin, double end) const {
    return (end - begin) * (linear_seconds + quadratic_seconds * (end + begin));
  }

  double fixed_seconds = 0;
  double linear_seconds = 0;
  double quadratic_seconds = 0;
};

// Medians at several lengths up to `longest_tokens`, or as many as the server takes.
absl::StatusOr<std::vector<PrefillPoint>> MeasurePrefill(const CompletionServer& server,
                                                         uint64_t longest_tokens);

}  // namespace kvloft::plan
