// Times storage as Red Hat's sizing guide does with fio: direct random I/O at the model's block
// size, three reads to each write, from 16 jobs that each wait for one at a time.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/size.h"

namespace kvloft::plan {

struct StorageSpeed {
  double read_bytes_per_second = 0;
  std::optional<double> write_bytes_per_second;
  // Of reading one block.
  std::optional<double> p50_seconds;
  std::optional<double> p99_seconds;
};

struct ProbeOptions {
  uint64_t size_bytes = kGiB;  // Of all scratch files together; at least a block for each job.
  absl::Duration time = absl::Seconds(10);
};

// The jobs are shared out over the folders, or their nearest parents that exist. Their files have
// no names, so they go with the process however it ends.
absl::StatusOr<StorageSpeed> ProbeFolders(const std::vector<std::string>& folders,
                                          uint64_t block_bytes, const ProbeOptions& options);

}  // namespace kvloft::plan
