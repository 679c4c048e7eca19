// Asynchronous reads and writes of one file. Any thread may submit.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "common/mapping.h"
#include "common/unique_fd.h"

namespace kvloft {

// kAuto is io_uring where the kernel allows it, and else threads.
enum class IoEngine { kAuto, kUring, kThreads };

struct IoRequest {
  bool write = false;
  uint64_t offset_bytes = 0;
  Bytes bytes;
  // Runs on a thread of the device, so it must not wait. DataLoss if the file ends too soon.
  absl::AnyInvocable<void(absl::Status)> done;
  uint64_t chunk_bytes = 0;  // Of all that it is a part of.
};

class Device {
 public:
  // Finishes what was submitted.
  virtual ~Device() = default;

  // Only queues the request. Reads go before writes.
  virtual void Submit(IoRequest request) = 0;
  // Such as "io_uring, O_DIRECT".
  virtual std::string Describe() const = 0;
};

struct DataFile {
  UniqueFd fd;
  std::string why_cached;  // Empty if it bypasses the page cache.
};

// Both bypass the page cache where the file system and the drive can do that for single pages.
absl::StatusOr<DataFile> OpenDataFile(const std::string& path, bool read_only = false);
absl::StatusOr<std::unique_ptr<Device>> OpenDevice(const std::string& path, IoEngine engine,
                                                   bool read_only = false);

// The two engines that OpenDevice chooses from. `cache_mode` is the text that Describe ends with.
// NewUringDevice takes `file` only if it succeeds, so that the caller can fall back to threads.
absl::StatusOr<std::unique_ptr<Device>> NewUringDevice(UniqueFd& file,
                                                       const std::string& cache_mode);
std::unique_ptr<Device> NewThreadDevice(UniqueFd file, const std::string& cache_mode);

}  // namespace kvloft
