// A Device reads and writes one file asynchronously, through io_uring or a pool of threads. Any
// thread may submit requests.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "common/mapping.h"
#include "common/unique_fd.h"

namespace kvloft {

// kAuto means io_uring where the kernel allows it, and threads elsewhere.
enum class IoEngine { kAuto, kUring, kThreads };

struct IoRequest {
  bool write = false;
  uint64_t offset_bytes = 0;
  Bytes bytes;
  // This runs on one of the device's threads, so it must not wait. It gets DataLoss if the file
  // ends too soon.
  absl::AnyInvocable<void(absl::Status)> done;
  uint64_t chunk_bytes = 0;  // The size of the whole chunk, by which IoQueue groups reads.
};

class Device {
 public:
  // Waits for all submitted requests to end.
  virtual ~Device() = default;

  // Only queues the request. Reads go before writes.
  virtual void Submit(IoRequest request) = 0;
  // Returns a text for the status, such as "io_uring, O_DIRECT".
  virtual std::string Describe() const = 0;
};

// For a thread that only passes requests on. It asks the scheduler for short time slices, so that
// the thread runs as soon as it wakes even if copies occupy every core. Linux honours that
// from 6.12.
void PreferShortTimeSlices();

struct DataFile {
  UniqueFd fd;
  std::string why_cached;  // Why the file uses the page cache. It is empty with O_DIRECT.
};

// Both use O_DIRECT if the file system and the drive allow it for single pages of 4 KiB.
absl::StatusOr<DataFile> OpenDataFile(const std::string& path, bool read_only = false);
absl::StatusOr<std::unique_ptr<Device>> OpenDevice(const std::string& path, IoEngine engine,
                                                   bool read_only = false);

// The two engines that OpenDevice chooses from. `cache_mode` is the text that Describe ends with.
// NewUringDevice takes `file` only if it succeeds, so that the caller can fall back to threads.
absl::StatusOr<std::unique_ptr<Device>> NewUringDevice(UniqueFd& file,
                                                       const std::string& cache_mode);
std::unique_ptr<Device> NewThreadDevice(UniqueFd file, const std::string& cache_mode);

}  // namespace kvloft
