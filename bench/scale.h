// `kvloft-bench scale`: compares a daemon that has many chunks on disk with one that has a tenth as
// many. docs/internals/benchmarks.md gives the method.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "bench/comparison.h"
#include "bench/trials.h"

namespace kvloft::bench {

struct ScaleOptions {
  static constexpr uint32_t kLeastChunks = 40'000;

  uint32_t chunks = 3'000'000;
  uint32_t rounds = 15;
  Machine machine;
};

absl::StatusOr<std::vector<Comparison>> MeasureScale(const ScaleOptions& options);

}  // namespace kvloft::bench
