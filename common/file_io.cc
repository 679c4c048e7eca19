#include "common/file_io.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/status.h"

namespace kvloft {

absl::Status ReadAt(int fd, uint64_t offset_bytes, Bytes bytes) {
  while (!bytes.empty()) {
    const ssize_t moved = TEMP_FAILURE_RETRY(pread(fd, bytes.data(), bytes.size(), offset_bytes));
    if (moved < 0) return ErrnoError("cannot read");
    if (moved == 0) return absl::DataLossError("the file ends too soon");
    bytes.remove_prefix(moved);
    offset_bytes += moved;
  }
  return absl::OkStatus();
}

absl::Status WriteAt(int fd, uint64_t offset_bytes, ConstBytes bytes) {
  while (!bytes.empty()) {
    const ssize_t moved = TEMP_FAILURE_RETRY(pwrite(fd, bytes.data(), bytes.size(), offset_bytes));
    if (moved < 0) return ErrnoError("cannot write");
    if (moved == 0) return absl::InternalError("cannot write: the file takes no more");
    bytes.remove_prefix(moved);
    offset_bytes += moved;
  }
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> FileSize(int fd) {
  struct stat status{};
  if (fstat(fd, &status) != 0) return ErrnoError("cannot read the file's size");
  return status.st_size;
}

absl::Status Resize(int fd, uint64_t size_bytes) {
  if (TEMP_FAILURE_RETRY(ftruncate(fd, size_bytes)) != 0) return ErrnoError("cannot resize");
  return absl::OkStatus();
}

absl::Status ReserveSpace(int fd, uint64_t offset_bytes, uint64_t size_bytes) {
  if (TEMP_FAILURE_RETRY(fallocate(fd, 0, offset_bytes, size_bytes)) != 0 && errno != EOPNOTSUPP) {
    return ErrnoError("cannot reserve space");
  }
  return absl::OkStatus();
}

}  // namespace kvloft
