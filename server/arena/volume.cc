#include "server/arena/volume.h"

#include <mntent.h>
#include <sys/vfs.h>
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
  std::ifstream mounts("/proc/self/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    const std::vector<absl::string_view> fields = absl::StrSplit(line, ' ');
    if (fields.size() < 5) continue;
    const std::string mount_point = MountinfoPath(fields[4]);
    if (!IsWithin(path, mount_point) || mount_point.size() < volume.mount_point.size()) continue;
    volume.mount_point = mount_point;
    volume.inner_path = MountinfoPath(fields[3]) + path.substr(mount_point.size());
  }
}

absl::StatusOr<std::string> Resolved(const std::string& folder) {
  std::error_code error;
  const auto path = std::filesystem::weakly_canonical(std::filesystem::absolute(folder), error);
  if (error) return absl::ErrnoToStatus(error.value(), folder);
  return WithoutLastSlash(path.string());
}

// A mount point that /etc/fstab has between the folder and the volume that it lies on now.
std::optional<std::string> UnmountedInFstab(const std::string& path, const Volume& volume) {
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
  KVLOFT_ASSIGN_OR_RETURN(const std::string path, Resolved(folder));
  struct statfs about{};
  for (std::filesystem::path nearest = path + "/"; statfs(nearest.c_str(), &about) != 0;
       nearest = nearest.parent_path()) {
    if ((errno != ENOENT && errno != ENOTDIR) || !nearest.has_relative_path()) {
      return ErrnoError(folder);
    }
  }
  Volume volume{XXH3_64bits_withSeed(&about.f_fsid, sizeof about.f_fsid, about.f_type)};
  FindMount(path, volume);
  return volume;
}

bool Volume::LiesBeneath(const Volume& former) const {
  if (file_system_id == former.file_system_id) return false;
  const bool mount_has_gone =
      mount_point != former.mount_point && IsWithin(former.mount_point, mount_point);
  return mount_has_gone ||
         (inner_path != former.inner_path && absl::EndsWith(inner_path, former.inner_path));
}

absl::StatusOr<Volume> MountedVolumeOf(const std::string& folder,
                                       const std::optional<Volume>& formerly) {
  KVLOFT_ASSIGN_OR_RETURN(Volume volume, Volume::Of(folder));
  if (formerly && volume.LiesBeneath(*formerly)) {
    return absl::UnavailableError(absl::StrCat(
        "the volume of ", folder, " is not mounted; mount it or, if it is gone for good, run ",
        "'kvloft retire ", folder, "' and restart the daemon"));
  }
  KVLOFT_ASSIGN_OR_RETURN(const std::string path, Resolved(folder));
  if (const std::optional<std::string> mount_point = UnmountedInFstab(path, volume)) {
    return absl::UnavailableError(absl::StrCat("the volume of ", folder, " is not mounted; mount ",
                                               *mount_point, ", or take it out of /etc/fstab"));
  }
  return volume;
}

}  // namespace kvloft
