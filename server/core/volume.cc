#include "server/core/volume.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <mntent.h>
#include <sys/ioctl.h>
#include <sys/vfs.h>
#include <unistd.h>
#include <xxhash.h>

#include <array>
#include <deque>
#include <filesystem>
#include <fstream>
#include <memory>
#include <set>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/status.h"
#include "common/unique_fd.h"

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

// See proc_pid_mountinfo(5). A later line is mounted over an earlier one. Returns the path on the
// server, if it is a network file system.
std::string FindMount(const std::string& path, Volume& volume) {
  std::string exported;
  volume.inner_path = path;
  std::ifstream mounts(kMountTable);
  for (std::string line; std::getline(mounts, line);) {
    const std::vector<absl::string_view> fields = absl::StrSplit(line, ' ');
    if (fields.size() < 5) continue;
    const std::string mount_point = MountinfoPath(fields[4]);
    if (!IsWithin(path, mount_point) || mount_point.size() < volume.mount_point.size()) continue;
    volume.mount_point = mount_point;
    volume.inner_path = MountinfoPath(fields[3]) + path.substr(mount_point.size());
    const absl::string_view source = fields[fields.size() - 2];
    const size_t after_server = source.find_last_of(":=");
    exported =
        after_server != absl::string_view::npos ? std::string(source.substr(after_server)) : "";
  }
  return exported;
}

std::set<std::string> MountPoints() {
  std::set<std::string> mount_points;
  std::ifstream mounts(kMountTable);
  for (std::string line; std::getline(mounts, line);) {
    const std::vector<absl::string_view> fields = absl::StrSplit(line, ' ');
    if (fields.size() >= 5) mount_points.insert(MountinfoPath(fields[4]));
  }
  return mount_points;
}

// Follows the symbolic links in as much of the path as exists and can be read. Unlike realpath(3),
// it does not touch the mount points on the way. Those cannot be links, and one that /etc/fstab
// names may be a dead network mount that has nothing to do with the daemon.
std::string Resolved(const std::string& folder, const std::set<std::string>& mount_points) {
  constexpr int kMaxLinks = 40;  // The kernel has the same limit.
  std::error_code error;
  const std::filesystem::path path = std::filesystem::absolute(folder, error).lexically_normal();
  std::deque<std::filesystem::path> names(path.begin(), path.end());
  std::filesystem::path resolved;
  for (int links = 0; !names.empty();) {
    const std::filesystem::path next = (resolved / names.front()).lexically_normal();
    names.pop_front();
    std::filesystem::path target;
    if (links < kMaxLinks && !mount_points.contains(WithoutLastSlash(next.string()))) {
      target = std::filesystem::read_symlink(next, error);
    }
    if (target.empty()) {
      resolved = next;
    } else {
      ++links;
      names.insert(names.begin(), target.begin(), target.end());
    }
  }
  return WithoutLastSlash(resolved.string());
}

// The id that statfs gives for XFS is its device's number, which a replacement in the same slot has
// too. This is XFS_IOC_FSGEOMETRY_V1, of ioctl_xfs_fsgeometry(2).
std::optional<uint64_t> XfsId(const char* folder) {
  struct Geometry {
    std::array<uint64_t, 8> sizes;
    std::array<char, 16> uuid;
    std::array<uint32_t, 8> features;
  } geometry{};
  const UniqueFd fd(open(folder, O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  if (ioctl(fd.get(), _IOR('X', 100, Geometry), &geometry) != 0) return std::nullopt;
  return XXH3_64bits(geometry.uuid.data(), geometry.uuid.size());
}

// 0 if the file system does not answer. The exports of one server may have the same f_fsid.
uint64_t FileSystemId(const std::string& path, const std::string& exported) {
  struct statfs about{};
  std::filesystem::path nearest = path + "/";
  for (; statfs(nearest.c_str(), &about) != 0; nearest = nearest.parent_path()) {
    if ((errno != ENOENT && errno != ENOTDIR) || !nearest.has_relative_path()) return 0;
  }
  if (about.f_type == XFS_SUPER_MAGIC) return XfsId(nearest.c_str()).value_or(0);
  return XXH3_64bits_withSeed(&about.f_fsid, sizeof about.f_fsid,
                              XXH3_64bits_withSeed(exported.data(), exported.size(), about.f_type));
}

// A mount point that /etc/fstab has between the folder and the volume that it lies on now.
std::optional<std::string> UnmountedInFstab(const std::string& folder, const Volume& volume) {
  if (access(kMountTable, R_OK) != 0) return std::nullopt;  // Nothing would seem to be mounted.
  const std::unique_ptr<FILE, int (*)(FILE*)> table(setmntent("/etc/fstab", "re"), endmntent);
  const std::set<std::string> mounted = MountPoints();
  const std::string path = Resolved(folder, mounted);
  std::array<char, 4096> buffer{};
  for (mntent entry{};
       table != nullptr && getmntent_r(table.get(), &entry, buffer.data(), buffer.size());) {
    if (entry.mnt_dir[0] != '/') continue;  // Swap has "none" there.
    std::string mount_point = Resolved(entry.mnt_dir, mounted);
    if (IsWithin(path, mount_point) && mount_point.size() > volume.mount_point.size()) {
      return mount_point;
    }
  }
  return std::nullopt;
}

}  // namespace

absl::StatusOr<Volume> Volume::Of(const std::string& folder) {
  const std::string path = Resolved(folder, MountPoints());
  Volume volume;
  const std::string exported = FindMount(path, volume);
  volume.file_system_id = FileSystemId(path, exported);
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
    return absl::UnavailableError(
        absl::StrCat("the volume of ", folder,
                     " is not mounted; mount it or its replacement. To use the folder without a "
                     "volume of its own, run 'kvloft retire ",
                     folder, "' and restart the daemon"));
  }
  if (const std::optional<std::string> mount_point = UnmountedInFstab(folder, volume)) {
    return absl::UnavailableError(absl::StrCat("the volume of ", folder, " is not mounted; mount ",
                                               *mount_point, ", or take it out of /etc/fstab"));
  }
  return volume;
}

}  // namespace kvloft
