// `kvloft-bench lookup`: compares lookups with an empty call. docs/internals/benchmarks.md gives
// the method.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "bench/comparison.h"
#include "bench/trials.h"

namespace kvloft::bench {

struct LookupBenchOptions {
  uint32_t rounds = 15;
  uint32_t long_keys = 32768;
  Machine machine;
};

absl::StatusOr<std::vector<Comparison>> MeasureLookups(const LookupBenchOptions& options);

}  // namespace kvloft::bench
