// `kvloft-bench transfer`: the daemon's bandwidth beside the hardware's. docs/benchmarks.md gives
// the method.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "bench/comparison.h"
#include "common/size.h"

namespace kvloft::bench {

struct TransferOptions {
  uint64_t chunk_bytes = 2 * kMiB;
  // Of one timed move. Without it, 256 MiB or what fits into `memory_path`.
  std::optional<uint64_t> size_bytes;
  uint32_t rounds = 21;
  // Of the daemon's copies and of memcpy's alike.
  int threads = 1;
  std::string memory_path = "/dev/shm";
  std::string disk_path = "/var/tmp";
};

struct TransferResult {
  // With its size filled in.
  TransferOptions options;
  std::vector<Comparison> comparisons;
  // How the drive was read, and what could not be measured and why.
  std::vector<std::string> notes;
};

absl::StatusOr<TransferResult> MeasureTransfers(const TransferOptions& options);

}  // namespace kvloft::bench
