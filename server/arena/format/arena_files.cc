#include "server/arena/format/arena_files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>

#include "absl/strings/cord.h"
#include "absl/strings/numbers.h"
#include "absl/time/clock.h"
#include "common/status.h"
#include "server/arena/format/table_scan.h"

namespace kvloft {
namespace {

namespace fs = std::filesystem;

constexpr char kDataName[] = "kvloft.data";
constexpr char kTableName[] = "kvloft.table";
// What an unused file system has, and what is left of ours once the two files are removed.
constexpr std::array kHarmlessNames = {"lost+found",    ".snapshot",         ".zfs",
                                       "kvloft.purges", "kvloft.purges.new", "kvloft.probe",
                                       "kvloft.places", "kvloft.places.new", "kvloft.boot"};

// A killed daemon keeps its lock until the kernel has torn down its mappings.
constexpr int kLockAttempts = 100;
constexpr absl::Duration kLockPause = absl::Milliseconds(10);

constexpr char kErrnoPayload[] = "kvloft/errno";

absl::Status Unusable(absl::string_view what, int error, bool writes = true) {
  absl::Status status =
      InvalidArgument(absl::ErrnoToStatus(error, what).message(),
                      writes ? "; choose a path that this user can write to" : "");
  status.SetPayload(kErrnoPayload, absl::Cord(absl::StrCat(error)));
  return status;
}

absl::StatusOr<UniqueFd> OpenPath(const std::string& path, int flags) {
  UniqueFd fd(open(path.c_str(), flags | O_CLOEXEC, 0600));
  if (fd.valid()) return fd;
  const int error = errno;
  return Unusable("cannot open " + path, error, (flags & O_ACCMODE) != O_RDONLY);
}

// Whatever is not known to be absent, so that the next call reports a real error.
bool MayExist(const std::string& path) {
  struct stat status{};
  return lstat(path.c_str(), &status) == 0 || (errno != ENOENT && errno != ENOTDIR);
}

// An error that may pass does not count.
bool LeadsElsewhere(const std::string& path, int fd) {
  struct stat named{};
  struct stat opened{};
  if (stat(path.c_str(), &named) != 0) return errno == ENOENT || errno == ENOTDIR;
  return fstat(fd, &opened) == 0 &&
         (named.st_dev != opened.st_dev || named.st_ino != opened.st_ino);
}

absl::Status MakeFolder(const fs::path& folder) {
  std::error_code error;
  if (fs::create_directories(folder, error)) fs::permissions(folder, fs::perms::owner_all, error);
  if (!error) return absl::OkStatus();
  return Unusable("cannot create " + folder.string(), error.value());
}

absl::Status CheckOursOrEmpty(const std::string& folder) {
  if (ArenaFiles::LieIn(folder)) return absl::OkStatus();
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (std::error_code ignored; entry->is_socket(ignored)) continue;
    if (std::ranges::count(kHarmlessNames, name) > 0) continue;
    return InvalidArgument(folder, " is not kvloft's: it holds '", name,
                           "'; choose an empty or new folder, such as ", folder, "/kvloft");
  }
  return error ? Unusable("cannot list " + folder, error.value()) : absl::OkStatus();
}

absl::Status CheckVersion(const ArenaFiles& files) {
  if (!MayExist(files.table_path)) return absl::OkStatus();
  KVLOFT_ASSIGN_OR_RETURN(const UniqueFd table, OpenPath(files.table_path, O_RDONLY | O_NOFOLLOW));
  return WithContext(files.folder, CheckTableHeader(table.get()).status());
}

absl::Status CheckComplete(const ArenaFiles& files) {
  if (!ArenaFiles::LieIn(files.folder)) {
    return InvalidArgument(files.folder, " holds nothing of kvloft's; check the path");
  }
  for (const char* name : {kTableName, kDataName}) {
    if (!MayExist(fs::path(files.folder) / name)) {
      return absl::DataLossError(absl::StrCat(name, " is missing"));
    }
  }
  return absl::OkStatus();
}

void HideFromOthers(int fd) {
  if (struct stat status{}; fstat(fd, &status) == 0 && (status.st_mode & S_IRWXO) != 0) {
    fchmod(fd, status.st_mode & (S_IRWXU | S_IRWXG));
  }
}

absl::Status Rebind(const UniqueFd& kept, const UniqueFd& opened) {
  if (dup3(opened.get(), kept.get(), O_CLOEXEC) < 0) return ErrnoError("cannot reopen a file");
  return absl::OkStatus();
}

absl::Status Replace(const UniqueFd& kept, const std::string& path) {
  unlink(path.c_str());
  KVLOFT_ASSIGN_OR_RETURN(const UniqueFd created, OpenPath(path, O_RDWR | O_CREAT | O_EXCL));
  return Rebind(kept, created);
}

absl::Status Lock(int fd, int kind, const std::string& folder) {
  for (int attempt = 0; attempt < kLockAttempts; ++attempt) {
    if (flock(fd, kind | LOCK_NB) == 0) return absl::OkStatus();
    if (errno != EWOULDBLOCK) return ErrnoError("cannot lock ", folder);
    absl::SleepFor(kLockPause);
  }
  return absl::AlreadyExistsError(absl::StrCat(
      folder, " is in use by another running kvloft daemon; stop it, or choose another folder"));
}

}  // namespace

absl::StatusOr<ArenaFiles> ArenaFiles::Open(const std::string& folder, Access access) {
  const bool writes = access == Access::kWrite;
  ArenaFiles files{.read_only = !writes,
                   .folder = folder,
                   .data_path = fs::path(folder) / kDataName,
                   .table_path = fs::path(folder) / kTableName};
  if (writes) {
    KVLOFT_ASSIGN_OR_RETURN(files.volume, MountedVolumeOf(folder, std::nullopt));
    KVLOFT_RETURN_IF_ERROR(MakeFolder(folder));
  }
  KVLOFT_ASSIGN_OR_RETURN(files.lock, OpenPath(folder, O_RDONLY | O_DIRECTORY));
  if (access != Access::kLook) {
    KVLOFT_RETURN_IF_ERROR(Lock(files.lock.get(), writes ? LOCK_EX : LOCK_SH, folder));
  }
  KVLOFT_RETURN_IF_ERROR(CheckVersion(files));
  KVLOFT_RETURN_IF_ERROR(writes ? CheckOursOrEmpty(folder) : CheckComplete(files));
  const int flags = (writes ? O_RDWR | O_CREAT : O_RDONLY) | O_NOFOLLOW;
  KVLOFT_ASSIGN_OR_RETURN(files.table, OpenPath(files.table_path, flags));
  KVLOFT_ASSIGN_OR_RETURN(files.data, OpenPath(files.data_path, flags));
  if (writes) {
    HideFromOthers(files.table.get());
    HideFromOthers(files.data.get());
  }
  return files;
}

int ArenaFiles::ErrnoOf(const absl::Status& error) {
  int number = 0;
  const auto payload = error.GetPayload(kErrnoPayload);
  return payload && absl::SimpleAtoi(std::string(*payload), &number) ? number : 0;
}

absl::Status ArenaFiles::CheckContents(const std::string& folder) {
  if (!MayExist(folder)) return absl::OkStatus();
  KVLOFT_RETURN_IF_ERROR(
      CheckVersion({.folder = folder, .table_path = fs::path(folder) / kTableName}));
  return CheckOursOrEmpty(folder);
}

bool ArenaFiles::LieIn(const std::string& folder) {
  return MayExist(fs::path(folder) / kTableName) || MayExist(fs::path(folder) / kDataName);
}

bool ArenaFiles::Gone() const {
  return LeadsElsewhere(table_path, table.get()) || LeadsElsewhere(data_path, data.get());
}

absl::Status ArenaFiles::Renew() const {
  KVLOFT_RETURN_IF_ERROR(MountedVolumeOf(folder, volume).status());
  if (LeadsElsewhere(folder, lock.get())) {
    KVLOFT_RETURN_IF_ERROR(MakeFolder(folder));
    KVLOFT_ASSIGN_OR_RETURN(const UniqueFd opened, OpenPath(folder, O_RDONLY | O_DIRECTORY));
    KVLOFT_RETURN_IF_ERROR(Lock(opened.get(), LOCK_EX, folder));
    KVLOFT_RETURN_IF_ERROR(CheckOursOrEmpty(folder));
    KVLOFT_RETURN_IF_ERROR(CheckVersion(*this));  // A folder that is refused must not stay locked.
    KVLOFT_RETURN_IF_ERROR(Rebind(lock, opened));
  }
  KVLOFT_RETURN_IF_ERROR(CheckVersion(*this));
  KVLOFT_RETURN_IF_ERROR(Replace(table, table_path));
  return Replace(data, data_path);
}

bool ArenaFiles::InUse() const {
  if (flock(lock.get(), LOCK_SH | LOCK_NB) != 0) return true;
  flock(lock.get(), LOCK_UN);
  return false;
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
