// `kvloft-bench restart`: measures how long a killed daemon takes to serve its first hit.
// docs/internals/benchmarks.md gives the method.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace kvloft::bench {

struct RestartOptions {
  uint32_t chunks = 100'000;
  uint32_t rounds = 5;
  int threads = 1;
  std::string memory_path = "/dev/shm";
  std::string disk_path = "/var/tmp";
};

// Each series has the seconds of every round.
struct RestartResult {
  uint32_t chunks = 0;
  // In these rounds, the pool and the disk tier both hold every chunk.
  std::vector<double> after_kill;
  // In these rounds, the pool is gone and the disk tier's table is not in the page cache.
  std::vector<double> after_reboot;
};

absl::StatusOr<RestartResult> MeasureRestarts(const RestartOptions& options);

}  // namespace kvloft::bench
