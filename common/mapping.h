// Memory mappings that unmap themselves, and memory that two processes can share safely.
#pragma once

#include <cstddef>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "common/unique_fd.h"

namespace kvloft {

using Bytes = absl::Span<std::byte>;
using ConstBytes = absl::Span<const std::byte>;

class Mapping {
 public:
  // The first `size_bytes` of a file, readable, writable and shared. `fd` may be closed afterwards.
  static absl::StatusOr<Mapping> OfFile(int fd, size_t size_bytes);
  // Zeroed, page-aligned private memory.
  static absl::StatusOr<Mapping> Anonymous(size_t size_bytes);

  Mapping() = default;
  Mapping(Mapping&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}
  Mapping& operator=(Mapping other) noexcept {
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Mapping();

  Bytes bytes() const { return bytes_; }
  std::byte* data() const { return bytes_.data(); }
  size_t size() const { return bytes_.size(); }

 private:
  static absl::StatusOr<Mapping> Map(int fd, size_t size_bytes, int flags);

  Bytes bytes_;
};

// Moves part of a Mapping, whose pages exist, onto huge pages where the kernel can (from Linux 6.1,
// also on a tmpfs mounted without them). DMA then needs far fewer segments. Other threads may use
// the bytes meanwhile.
void MoveToHugePages(Bytes bytes);

// A memfd sealed at `size_bytes`, so that no process can make another's mapping of it fault.
absl::StatusOr<UniqueFd> CreateSealedMemory(const char* name, size_t size_bytes);

}  // namespace kvloft
