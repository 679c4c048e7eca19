// Baselines that show what the hardware does without kvloft: direct reads and writes of a file, and
// the memory that they use.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/mapping.h"
#include "common/unique_fd.h"

struct io_uring;

namespace kvloft::bench {

// Returns memory like the pool's: a shared mapping of an unnamed file in `folder`, faulted in, and
// on huge pages where the kernel provides them.
absl::StatusOr<Mapping> MapLikeThePool(const std::string& folder, uint64_t size_bytes);

// Maps an existing file whole, with its pages faulted in.
absl::StatusOr<Mapping> MapExisting(const std::string& path);

// A file that is read and written with O_DIRECT. Every size and offset is a multiple of 4 KiB.
class BareFile {
 public:
  static constexpr uint32_t kMaxDepth = 64;

  static absl::StatusOr<std::unique_ptr<BareFile>> Open(const std::string& path);
  ~BareFile();

  // It is false where the kernel forbids io_uring. Each of `depth` threads then makes one call at a
  // time.
  bool has_uring() const { return ring_ != nullptr; }

  struct Move {
    bool write = false;
    uint64_t offset_bytes = 0;
    uint64_t size_bytes = 0;
    Bytes memory;  // If it is smaller than `size_bytes`, it is reused cyclically.
    uint64_t piece_bytes = 0;
    uint32_t depth = 0;  // How many pieces are in flight.
    // It is called with each piece that has arrived, and with its offset in the move. It may be
    // null.
    std::function<void(uint64_t at, Bytes piece)> use;
  };
  absl::StatusOr<absl::Duration> Time(const Move& move);
  // Returns the time that fio would need for `size_bytes`, at the rate that it reaches on the
  // file's first `span_bytes`. The rate is measured after a ramp-up, in which fio faults in its
  // buffers.
  absl::StatusOr<absl::Duration> TimeFio(uint64_t size_bytes, uint64_t span_bytes,
                                         uint64_t piece_bytes, uint32_t depth);

 private:
  explicit BareFile(UniqueFd fd);
  // Both return how many bytes moved.
  absl::StatusOr<uint64_t> MoveByUring(const Move& move);
  uint64_t MoveByThreads(const Move& move) const;

  const UniqueFd fd_;
  std::unique_ptr<io_uring> ring_;
};

// Works like BareFile::TimeFio, over the files under `folder`. They all stay open, because fio
// drains its queue whenever it closes one.
absl::StatusOr<absl::Duration> TimeFioOnFolder(const std::string& folder, uint64_t size_bytes,
                                               uint64_t piece_bytes, uint32_t depth);

}  // namespace kvloft::bench
