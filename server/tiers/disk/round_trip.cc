#include "server/tiers/disk/round_trip.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "common/file_io.h"
#include "common/status.h"
#include "server/core/chunk.h"

namespace kvloft {
namespace {

constexpr char kName[] = "kvloft.probe";

absl::Status RoundTrip(int folder_fd) {
  const UniqueFd file(openat(folder_fd, kName, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600));
  if (!file.valid()) return ErrnoError("cannot create a file");
  unlinkat(folder_fd, kName, 0);
  fcntl(file.get(), F_SETFL, O_DIRECT);  // Where the file system has it.
  KVLOFT_ASSIGN_OR_RETURN(const Mapping memory, Mapping::Anonymous(2 * kPageBytes));
  const Bytes sent = memory.bytes().first(kPageBytes);
  const Bytes back = memory.bytes().last(kPageBytes);
  std::ranges::fill(sent, std::byte{0xA5});
  absl::Status written = WriteAt(file.get(), 0, sent);
  if (absl::IsInvalidArgument(written)) {  // The drive's sectors are larger than a page.
    fcntl(file.get(), F_SETFL, 0);
    written = WriteAt(file.get(), 0, sent);
  }
  KVLOFT_RETURN_IF_ERROR(written);
  KVLOFT_RETURN_IF_ERROR(ReadAt(file.get(), 0, back));
  return std::ranges::equal(sent, back) ? absl::OkStatus()
                                        : absl::InternalError("it returns other bytes than it got");
}

}  // namespace

absl::Status WriteAndReadBack(const ArenaFiles& files) {
  absl::Status status = WithContext(files.folder, RoundTrip(files.lock.get()));
  // Other codes mean something to the callers, and an errno must not pass for one of them.
  if (status.ok() || absl::IsResourceExhausted(status)) return status;
  return absl::InternalError(status.message());
}

}  // namespace kvloft
