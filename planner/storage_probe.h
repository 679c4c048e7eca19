// Times storage as Red Hat's sizing guide does with fio: direct random I/O at the model's block
// size, three reads to each write, from 16 jobs that each wait for one at a time.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/mapping.h"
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

// The blocks of one job, which are removed with it. One thread at a time.
class Scratch {
 public:
  virtual ~Scratch() = default;

  virtual absl::Status Write(uint64_t block, ConstBytes bytes) = 0;
  virtual absl::Status Read(uint64_t block, Bytes bytes) = 0;
  // Comes once every block has been written.
  virtual absl::Status Settle() { return absl::OkStatus(); }
};

// A file without a name, which goes with the process however that ends. It lies in the folder, or
// in its nearest parent that exists.
absl::StatusOr<std::unique_ptr<Scratch>> ScratchInFolder(const std::string& folder);

using OpenScratch = absl::FunctionRef<absl::StatusOr<std::unique_ptr<Scratch>>(size_t job)>;

// `name` is for the progress bar.
absl::StatusOr<StorageSpeed> ProbeStorage(const std::string& name, OpenScratch open,
                                          uint64_t block_bytes, const ProbeOptions& options);

}  // namespace kvloft::plan
