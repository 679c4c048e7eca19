#include "server/arena/format/arena_files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <vector>

#include "absl/strings/cord.h"
#include "absl/strings/numbers.h"
#include "absl/time/clock.h"
#include "common/status.h"
#include "server/arena/format/access_log_name.h"
#include "server/arena/format/table_scan.h"

namespace kvloft {
namespace {

namespace fs = std::filesystem;

constexpr char kDataName[] = "kvloft.data";
constexpr char kTableName[] = "kvloft.table";
// What an unused file system has, and what is left of ours once the two files are removed.
constexpr std::array<const char*, 10> kHarmlessNames = {
    "lost+found",        ".snapshot",    ".zfs",          "kvloft.purges",
    "kvloft.purges.new", "kvloft.probe", "kvloft.places", "kvloft.places.new",
    "kvloft.boot",       kAccessLogName};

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

// Opens `name` in `folder`. `path` is what an error calls it.
absl::StatusOr<UniqueFd> OpenAt(int folder, const char* name, const std::string& path, int flags) {
  UniqueFd fd(openat(folder, name, flags | O_CLOEXEC, 0600));
  if (fd.valid()) return fd;
  const int error = errno;
  return Unusable("cannot open " + path, error, (flags & O_ACCMODE) != O_RDONLY);
}

absl::StatusOr<UniqueFd> OpenPath(const std::string& path, int flags) {
  return OpenAt(AT_FDCWD, path.c_str(), path, flags);
}

absl::StatusOr<UniqueFd> OpenFileOf(const ArenaFiles& files, const char* name, int flags) {
  return OpenAt(files.lock.get(), name, fs::path(files.folder) / name, flags);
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

// After `umount --lazy` a path leads beneath the mount point, but a descriptor stays on its volume.
// So this opens the deepest folder that exists, checks that `volume` is still mounted, and creates
// the rest through that descriptor.
absl::StatusOr<UniqueFd> MakeAndOpenFolder(const std::string& folder, const Volume& volume) {
  constexpr int kFlags = O_PATH | O_DIRECTORY | O_CLOEXEC;
  const auto failure = [&folder](int error) { return Unusable("cannot create " + folder, error); };
  std::vector<fs::path> missing;  // The deepest comes first.
  UniqueFd deepest;
  for (fs::path path = fs::path(".") / folder;; path = path.parent_path()) {
    deepest = UniqueFd(open(path.c_str(), kFlags));
    if (deepest.valid()) break;
    if (errno != ENOENT || !path.has_relative_path()) return failure(errno);
    if (path.has_filename()) missing.push_back(path.filename());
  }
  KVLOFT_RETURN_IF_ERROR(MountedVolumeOf(folder, volume).status());
  for (; !missing.empty(); missing.pop_back()) {
    const char* const name = missing.back().c_str();
    const mode_t mode = missing.size() == 1 ? 0700 : 0777;
    if (mkdirat(deepest.get(), name, mode) != 0 && errno != EEXIST) return failure(errno);
    const int created = openat(deepest.get(), name, kFlags);
    if (created < 0) return failure(errno);
    deepest = UniqueFd(created);
  }
  return OpenAt(deepest.get(), ".", folder, O_RDONLY | O_DIRECTORY);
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

absl::Status Replace(const ArenaFiles& files, const UniqueFd& kept, const char* name) {
  unlinkat(files.lock.get(), name, 0);
  KVLOFT_ASSIGN_OR_RETURN(const UniqueFd created,
                          OpenFileOf(files, name, O_RDWR | O_CREAT | O_EXCL));
  return Rebind(kept, created);
}

// The arena works without this file, so an error is ignored.
void CreateAccessLog(const ArenaFiles& files) {
  OpenFileOf(files, kAccessLogName, O_WRONLY | O_CREAT | O_EXCL).IgnoreError();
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

absl::StatusOr<ArenaFiles> ArenaFiles::Open(const std::string& folder, Access access,
                                            const std::optional<Volume>& expected) {
  const bool writes = access == Access::kWrite;
  ArenaFiles files{.read_only = !writes,
                   .folder = folder,
                   .data_path = fs::path(folder) / kDataName,
                   .table_path = fs::path(folder) / kTableName};
  const bool locks = access != Access::kLook;
  if (locks) {
    KVLOFT_ASSIGN_OR_RETURN(files.volume, MountedVolumeOf(folder, expected));
  }
  KVLOFT_ASSIGN_OR_RETURN(files.lock, writes ? MakeAndOpenFolder(folder, files.volume)
                                             : OpenPath(folder, O_RDONLY | O_DIRECTORY));
  if (locks) KVLOFT_RETURN_IF_ERROR(Lock(files.lock.get(), writes ? LOCK_EX : LOCK_SH, folder));
  absl::Status contents = CheckVersion(files);
  if (contents.ok()) contents = writes ? CheckOursOrEmpty(folder) : CheckComplete(files);
  // If the drive hung and was unmounted meanwhile, those checks saw what lies beneath it.
  if (locks) KVLOFT_RETURN_IF_ERROR(MountedVolumeOf(folder, files.volume).status());
  KVLOFT_RETURN_IF_ERROR(contents);
  const int flags = (writes ? O_RDWR | O_CREAT : O_RDONLY) | O_NOFOLLOW;
  KVLOFT_ASSIGN_OR_RETURN(files.table, OpenFileOf(files, kTableName, flags));
  KVLOFT_ASSIGN_OR_RETURN(files.data, OpenFileOf(files, kDataName, flags));
  if (writes) {
    HideFromOthers(files.table.get());
    HideFromOthers(files.data.get());
    CreateAccessLog(files);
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
    KVLOFT_ASSIGN_OR_RETURN(const UniqueFd opened, MakeAndOpenFolder(folder, volume));
    KVLOFT_RETURN_IF_ERROR(Lock(opened.get(), LOCK_EX, folder));
    KVLOFT_RETURN_IF_ERROR(CheckOursOrEmpty(folder));
    KVLOFT_RETURN_IF_ERROR(CheckVersion(*this));  // A folder that is refused must not stay locked.
    KVLOFT_RETURN_IF_ERROR(Rebind(lock, opened));
  }
  KVLOFT_RETURN_IF_ERROR(CheckVersion(*this));
  KVLOFT_RETURN_IF_ERROR(Replace(*this, table, kTableName));
  CreateAccessLog(*this);
  return Replace(*this, data, kDataName);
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
