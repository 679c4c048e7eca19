#include "server/arena/erase/zeroing.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <sys/ioctl.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "common/file_io.h"
#include "common/status.h"
#include "server/core/chunk.h"

namespace kvloft {
namespace {

constexpr uint64_t kPagesPerRead = 256;
constexpr uint64_t kZerosAtOnceBytes = kMiB;
// Zeros that go through the page cache are synced this often, so that no one sync takes long.
constexpr uint64_t kUnsyncedZerosBytes = 64 * kMiB;

bool LiesOn(int fd, uint32_t file_system_type) {
  struct statfs about{};
  return fstatfs(fd, &about) == 0 && static_cast<uint32_t>(about.f_type) == file_system_type;
}

// Returns the first run of pages within `range` that hold data, or an empty range.
absl::StatusOr<PageRange> FirstDataIn(int fd, PageRange range) {
  const off_t data = lseek(fd, static_cast<off_t>(range.first * kPageBytes), SEEK_DATA);
  if (data < 0 && errno == ENXIO) return PageRange{};
  if (data < 0) return ErrnoError("cannot find the data");
  const uint64_t first = data / kPageBytes;
  if (first >= range.end()) return PageRange{};
  const off_t hole = lseek(fd, data, SEEK_HOLE);
  if (hole < 0) return ErrnoError("cannot find the end of the data");
  return PageRange{first, std::min(PagesFor(hole), range.end()) - first};
}

}  // namespace

absl::Status ZeroPages(int fd, PageRange range) {
  const uint64_t offset_bytes = range.first * kPageBytes;
  const uint64_t size_bytes = range.count * kPageBytes;
  const auto succeeds = [&](int mode) {
    return TEMP_FAILURE_RETRY(
               fallocate(fd, mode | FALLOC_FL_KEEP_SIZE, offset_bytes, size_bytes)) == 0;
  };
  if (succeeds(FALLOC_FL_ZERO_RANGE)) return absl::OkStatus();
  if (!succeeds(FALLOC_FL_PUNCH_HOLE)) return OverwritePages(fd, range);
  // If something else has just taken the freed space, later writes will report that.
  ReserveSpace(fd, offset_bytes, size_bytes).IgnoreError();
  return absl::OkStatus();
}

absl::Status OverwritePages(int fd, PageRange range) {
  const std::vector<std::byte> zeros(kPageBytes);
  std::vector<std::byte> block;
  for (uint64_t first = range.first; first < range.end(); first += kPagesPerRead) {
    block.resize(std::min(kPagesPerRead, range.end() - first) * kPageBytes);
    KVLOFT_RETURN_IF_ERROR(ReadAt(fd, first * kPageBytes, absl::MakeSpan(block)));
    for (uint64_t at = 0; at < block.size(); at += kPageBytes) {
      if (std::memcmp(&block[at], zeros.data(), kPageBytes) == 0) continue;
      KVLOFT_RETURN_IF_ERROR(WriteAt(fd, first * kPageBytes + at, zeros));
    }
  }
  return absl::OkStatus();
}

absl::Status OverwriteOnDevice(int fd, PageRange range,
                               const std::function<bool()>& should_continue) {
  const auto step = [&should_continue] {
    return !should_continue || should_continue() ? absl::OkStatus()
                                                 : absl::CancelledError("erasing was stopped");
  };
  KVLOFT_RETURN_IF_ERROR(step());
  if (LiesOn(fd, TMPFS_MAGIC)) return absl::OkStatus();
  KVLOFT_ASSIGN_OR_RETURN(const Mapping zeros, Mapping::Anonymous(kZerosAtOnceBytes));
  const bool cached = (fcntl(fd, F_GETFL) & O_DIRECT) == 0;
  uint64_t unsynced_bytes = 0;
  const auto sync = [&] {
    const bool due = cached && std::exchange(unsynced_bytes, 0) > 0;
    return due && fdatasync(fd) != 0 ? ErrnoError("cannot sync") : absl::OkStatus();
  };
  while (range.count > 0) {
    KVLOFT_ASSIGN_OR_RETURN(const PageRange data, FirstDataIn(fd, range));
    if (data.count == 0) break;
    const uint64_t end_bytes = data.end() * kPageBytes;
    for (uint64_t at = data.first * kPageBytes; at < end_bytes; at += kZerosAtOnceBytes) {
      KVLOFT_RETURN_IF_ERROR(step());
      const Bytes bytes = zeros.bytes().first(std::min(kZerosAtOnceBytes, end_bytes - at));
      KVLOFT_RETURN_IF_ERROR(WriteAt(fd, at, bytes));
      unsynced_bytes += bytes.size();
      if (unsynced_bytes >= kUnsyncedZerosBytes) KVLOFT_RETURN_IF_ERROR(sync());
    }
    range = {data.end(), range.end() - data.end()};
  }
  return sync();
}

void AskForWritesInPlace(int fd) {
  int flags = 0;
  if (!LiesOn(fd, BTRFS_SUPER_MAGIC) || ioctl(fd, FS_IOC_GETFLAGS, &flags) != 0) return;
  flags |= FS_NOCOW_FL;
  ioctl(fd, FS_IOC_SETFLAGS, &flags);
}

}  // namespace kvloft
