#include "server/arena/arena_files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include <filesystem>

#include "absl/time/clock.h"
#include "common/status.h"

namespace kvloft {
namespace {

// A killed daemon keeps its lock until the kernel has torn down its mappings.
constexpr int kLockAttempts = 100;
constexpr absl::Duration kLockPause = absl::Milliseconds(10);

absl::Status Unusable(absl::string_view cause) {
  return InvalidArgument(cause, "; choose a path that this user can write to");
}

absl::StatusOr<UniqueFd> OpenPath(const std::string& path, int flags) {
  UniqueFd fd(open(path.c_str(), flags | O_CLOEXEC, 0600));
  if (!fd.valid()) return Unusable(ErrnoError("cannot open ", path).message());
  return fd;
}

absl::Status Lock(int fd, const std::string& folder) {
  for (int attempt = 0; attempt < kLockAttempts; ++attempt) {
    if (flock(fd, LOCK_EX | LOCK_NB) == 0) return absl::OkStatus();
    if (errno != EWOULDBLOCK) return ErrnoError("cannot lock ", folder);
    absl::SleepFor(kLockPause);
  }
  return absl::AlreadyExistsError(absl::StrCat(
      folder, " is in use by another running kvloft daemon; stop it, or choose another folder"));
}

}  // namespace

absl::StatusOr<ArenaFiles> ArenaFiles::Open(const std::string& folder) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) return Unusable(absl::StrCat("cannot create ", folder, ": ", error.message()));
  const std::filesystem::path path(folder);
  ArenaFiles files{
      .folder = folder, .data_path = path / "kvloft.data", .table_path = path / "kvloft.table"};
  KVLOFT_ASSIGN_OR_RETURN(files.lock, OpenPath(folder, O_RDONLY | O_DIRECTORY));
  KVLOFT_RETURN_IF_ERROR(Lock(files.lock.get(), folder));
  KVLOFT_ASSIGN_OR_RETURN(files.table, OpenPath(files.table_path, O_RDWR | O_CREAT | O_NOFOLLOW));
  KVLOFT_ASSIGN_OR_RETURN(files.data, OpenPath(files.data_path, O_RDWR | O_CREAT | O_NOFOLLOW));
  return files;
}

uint64_t ArenaFiles::HeldBytes() const {
  uint64_t held_bytes = 0;
  for (const int fd : {data.get(), table.get()}) {
    struct stat status{};
    if (fstat(fd, &status) == 0) held_bytes += status.st_blocks * S_BLKSIZE;
  }
  return held_bytes;
}

absl::StatusOr<uint64_t> ArenaFiles::RoomBytes() const {
  struct statvfs status{};
  if (fstatvfs(data.get(), &status) != 0) return ErrnoError("cannot measure ", folder);
  // A tmpfs mounted without a size reports no blocks at all.
  if (status.f_blocks == 0) return UINT64_MAX;
  return status.f_bavail * status.f_frsize + HeldBytes();
}

}  // namespace kvloft
