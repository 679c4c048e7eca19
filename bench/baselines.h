// What the hardware does without kvloft: a copy between two mappings, and a read of a file. Each
// call returns the time that it took.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/mapping.h"
#include "common/unique_fd.h"
#include "common/workers.h"

struct io_uring;

namespace kvloft::bench {

// Memory like the pool's: a shared mapping of a nameless file in `folder`, faulted in, on huge
// pages where the kernel gives them.
absl::StatusOr<Mapping> MapLikeThePool(const std::string& folder, uint64_t size_bytes);

// One memcpy for each piece, on all of the workers.
absl::Duration TimeMemcpy(ConstBytes from, Bytes to, uint64_t piece_bytes, Workers& workers);

// Maps an existing file whole, with its pages faulted in.
absl::StatusOr<Mapping> MapExisting(const std::string& path);

// A file that is read with O_DIRECT. Every size and offset is a multiple of 4 KiB.
class BareFile {
 public:
  static constexpr uint32_t kMaxDepth = 64;

  static absl::StatusOr<std::unique_ptr<BareFile>> Open(const std::string& path);
  ~BareFile();

  // False where the kernel forbids io_uring, and reads are one pread on each of `depth` threads.
  bool has_uring() const { return ring_ != nullptr; }

  // Keeps `depth` reads of a piece each in flight.
  absl::StatusOr<absl::Duration> TimeRead(uint64_t offset_bytes, Bytes to, uint64_t piece_bytes,
                                          uint32_t depth);
  // What fio needs for `size_bytes`, at its rate over the file's first `span_bytes`. That is
  // measured after a ramp, in which it faults its own buffers in.
  absl::StatusOr<absl::Duration> TimeFio(uint64_t size_bytes, uint64_t span_bytes,
                                         uint64_t piece_bytes, uint32_t depth);

 private:
  explicit BareFile(UniqueFd fd);
  absl::StatusOr<absl::Duration> TimeUring(uint64_t offset_bytes, Bytes to, uint64_t piece_bytes,
                                           uint32_t depth);

  const UniqueFd fd_;
  std::unique_ptr<io_uring> ring_;
};

// As BareFile::TimeFio, over the files under `folder`. They stay open, because fio lets its
// queue run empty to close one.
absl::StatusOr<absl::Duration> TimeFioOnFolder(const std::string& folder, uint64_t size_bytes,
                                               uint64_t piece_bytes, uint32_t depth);

}  // namespace kvloft::bench
