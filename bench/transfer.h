// `kvloft-bench transfer`: the data path beside the hardware's limits. docs/performance.md gives
// the method.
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
  // Of one move to or from the pool, and of one cascade. Both are rounded down to whole chunks.
  uint64_t size_bytes = 320 * kMiB;
  // Of a load from disk, and of the large one that others must pass.
  uint64_t prefix_bytes = 2 * kGiB;
  uint32_t rounds = 15;
  // Some of TransferParts(), or none for all.
  std::vector<std::string> only;
};

std::vector<std::string> TransferParts();

absl::StatusOr<std::vector<Comparison>> MeasureTransfers(const TransferOptions& options);

}  // namespace kvloft::bench
