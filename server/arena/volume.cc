#include "server/arena/volume.h"

#include <mntent.h>
#include <sys/vfs.h>
#include <unistd.h>
#include <xxhash.h>

#include <array>
#include <filesystem>
#include <fstream>
#include <memory>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/status.h"

namespace kvloft {
namespace {

constexpr char kMountTable[] = "/proc/self/mountinfo";

// Paths here have no slash at their end, so the root is the empty path.
std::string WithoutLastSlash(absl::string_view path) {
  return std::string(absl::StripSuffix(path, "/"));
}

bool IsWithin(const std::string& path, const std::string& folder) {
  return absl::StartsWith(path + "/", folder + "/");
}

std::string MountinfoPath(absl::string_view field) {
  std::string path;
  absl::CUnescape(field, &path);
  return WithoutLastSlash(path);
}

// See proc_pid_mountinfo(5). A later line is mounted over an earlier one.
void FindMount(const std::string& path, Volume& volume) {
  volume.inner_path = path;
  std::ifstream mounts(kMountTable);
  for (std::string line; std::getline(mounts, line);) {
    const std::vector<absl::string_view> fields = absl::StrSplit(line, ' ');
    if (fields.size() < 5) continue;
    const std::string mount_point = MountinfoPath(fields[4]);
    if (!IsWithin(path, mount_point) || mount_point.size() < volume.mount_point.size()) continue;
    volume.mount_point = mount_point;
    volume.inner_path = MountinfoPath(fields[3]) + path.substr(mount_point.size());
  }
}

// Follows the links in as much of the path as can be read, which a failing drive may cut short.
std::string Resolved(const std::string& folder) {
  std::error_code error;
  const std::filesystem::path path = std::filesystem::absolute(folder, error).lexically_normal();
  for (std::filesystem::path head = path; head.has_relative_path(); head = head.parent_path()) {
    const std::filesystem::path real = std::filesystem::canonical(head, error);
    if (error) continue;
    return WithoutLastSlash(WithoutLastSlash(real.string()) +
                            path.string().substr(WithoutLastSlash(head.string()).size()));
  }
  return WithoutLastSlash(path.string());
}

// 0 if the file system does not answer.
uint64_t FileSystemId(const std::string& path) {
  struct statfs about{};
  for (std::filesystem::path nearest = path + "/"; statfs(nearest.c_str(), &about) != 0;
       nearest = nearest.parent_path()) {
    if ((errno != ENOENT && errno != ENOTDIR) || !nearest.has_relative_path()) return 0;
  }
  return XXH3_64bits_withSeed(&about.f_fsid, sizeof about.f_fsid, about.f_type);
}

// A mount point that /etc/fstab has between the folder and the volume that it lies on now.
std::optional<std::string> UnmountedInFstab(const std::string& path, const Volume& volume) {
  if (access(kMountTable, R_OK) != 0) return std::nullopt;  // Nothing would seem to be mounted.
  const std::unique_ptr<FILE, int (*)(FILE*)> table(setmntent("/etc/fstab", "re"), endmntent);
  std::array<char, 4096> buffer{};
  for (mntent entry{};
       table != nullptr && getmntent_r(table.get(), &entry, buffer.data(), buffer.size());) {
    const std::string mount_point = WithoutLastSlash(entry.mnt_dir);
    if (IsWithin(path, mount_point) && mount_point.size() > volume.mount_point.size()) {
      return mount_point;
    }
  }
  return std::nullopt;
}

}  // namespace

absl::StatusOr<Volume> Volume::Of(const std::string& folder) {
  const std::string path = Resolved(folder);
  Volume volume{FileSystemId(path)};
  FindMount(path, volume);
  return volume;
}

bool Volume::LiesBeneath(const Volume& former) const {
  const bool same_file_system = file_system_id == former.file_system_id;
  if (same_file_system && inner_path == former.inner_path) return false;
  const bool mount_has_gone =
      mount_point != former.mount_point && IsWithin(former.mount_point, mount_point);
  return mount_has_gone || (!same_file_system && inner_path != former.inner_path &&
                            absl::EndsWith(inner_path, former.inner_path));
}

absl::StatusOr<Volume> MountedVolumeOf(const std::string& folder,
                                       const std::optional<Volume>& formerly) {
  KVLOFT_ASSIGN_OR_RETURN(Volume volume, Volume::Of(folder));
  if (formerly && volume.LiesBeneath(*formerly)) {
    return absl::UnavailableError(absl::StrCat(
        "the volume of ", folder, " is not mounted; mount it or, if it is gone for good, run ",
        "'kvloft retire ", folder, "' and restart the daemon"));
  }
  if (const std::optional<std::string> mount_point = UnmountedInFstab(Resolved(folder), volume)) {
    return absl::UnavailableError(absl::StrCat("the volume of ", folder, " is not mounted; mount ",
                                               *mount_point, ", or take it out of /etc/fstab"));
  }
  return volume;
}

}  // namespace kvloft
