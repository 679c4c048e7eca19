// `kvloft-bench transfer`: compares the data path with the hardware's limits.
// docs/internals/benchmarks.md gives the method.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "bench/comparison.h"
#include "bench/trials.h"
#include "common/size.h"

namespace kvloft::bench {

struct TransferOptions {
  Machine machine;
  // The size of one move to or from the pool, and of one cascade. It and `prefix_bytes` are rounded
  // down to whole chunks.
  uint64_t size_bytes = 320 * kMiB;
  // The size of a load from disk, and of the large load that small ones must overtake.
  uint64_t prefix_bytes = 2 * kGiB;
  uint32_t rounds = 15;
  // The names of the TransferParts() to run. If it is empty, all of them run.
  std::vector<std::string> only;
};

std::vector<std::string> TransferParts();

absl::StatusOr<std::vector<Comparison>> MeasureTransfers(const TransferOptions& options);

}  // namespace kvloft::bench
