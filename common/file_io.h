// Blocking reads and writes that move all of their bytes or fail.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "common/mapping.h"

namespace kvloft {

// DataLoss if the file ends first.
absl::Status ReadAt(int fd, uint64_t offset_bytes, Bytes bytes);
absl::Status WriteAt(int fd, uint64_t offset_bytes, ConstBytes bytes);
absl::StatusOr<uint64_t> FileSize(int fd);
absl::Status Resize(int fd, uint64_t size_bytes);
// Has the file system set space aside for the range, where it can do that at all.
absl::Status ReserveSpace(int fd, uint64_t offset_bytes, uint64_t size_bytes);

template <typename T>
Bytes BytesOf(T& value) {
  return {reinterpret_cast<std::byte*>(&value), sizeof value};
}

template <typename T>
ConstBytes BytesOf(const T& value) {
  return {reinterpret_cast<const std::byte*>(&value), sizeof value};
}

}  // namespace kvloft
