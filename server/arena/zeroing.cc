#include "server/arena/zeroing.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "common/file_io.h"
#include "common/status.h"
#include "server/arena/chunk.h"

namespace kvloft {
namespace {

constexpr uint64_t kPagesPerRead = 256;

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
  // If something else has just taken the space, writes report it.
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

}  // namespace kvloft
