// Measures storage the way Red Hat's sizing guide does with fio: random direct I/O at the model's
// block size, with three reads to each write, from 16 jobs that each have one operation in flight.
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
  // The latencies of reading one block.
  std::optional<double> p50_seconds;
  std::optional<double> p99_seconds;
};

struct ProbeOptions {
  // The total size of the scratch files. Each job gets at least one block.
  uint64_t size_bytes = kGiB;
  absl::Duration time = absl::Seconds(10);
};

// The temporary storage of one job, which is removed when this object is destroyed. Only one thread
// at a time may call it.
class Scratch {
 public:
  virtual ~Scratch() = default;

  virtual absl::Status Write(uint64_t block, ConstBytes bytes) = 0;
  virtual absl::Status Read(uint64_t block, Bytes bytes) = 0;
  // It is called once, after every block has been written.
  virtual absl::Status Settle() { return absl::OkStatus(); }
};

// Creates an unnamed file, which disappears however the process ends. It is in `folder` or, if that
// does not exist, in its nearest parent that does.
absl::StatusOr<std::unique_ptr<Scratch>> ScratchInFolder(const std::string& folder);

using OpenScratch = absl::FunctionRef<absl::StatusOr<std::unique_ptr<Scratch>>(size_t job)>;

// `name` labels the progress bar.
absl::StatusOr<StorageSpeed> ProbeStorage(const std::string& name, OpenScratch open,
                                          uint64_t block_bytes, const ProbeOptions& options);

}  // namespace kvloft::plan
