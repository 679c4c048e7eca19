#include "tests/simulation/machine/mounts.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>

#include "absl/strings/str_cat.h"

namespace kvloft::simulation {
namespace {

namespace fs = std::filesystem;

struct MountPoint {
  uint64_t volume = 0;  // The root volume is 0.
  bool mounted = false;
};

std::map<std::string, MountPoint> mount_points;  // By absolute path.
uint64_t last_volume = 0;

// Where a volume's files lie while it is not mounted.
std::string ShelfOf(const MountPoint& point) { return absl::StrCat("volume", point.volume); }

void WriteMountTable() {
  std::ofstream table(kMountTable);
  for (const auto& [path, point] : mount_points) {
    if (point.mounted) table << "2 1 0:" << point.volume << " / " << path << " rw - ext4 none rw\n";
  }
}

}  // namespace

void Mount(const std::string& folder) {
  MountPoint& point = mount_points[fs::absolute(folder)];
  if (point.mounted) return;
  if (point.volume == 0) {
    point.volume = ++last_volume;
    fs::create_directories(folder);
  } else {
    fs::rename(ShelfOf(point), folder);
  }
  point.mounted = true;
  WriteMountTable();
}

void Unmount(const std::string& folder) {
  MountPoint& point = mount_points[fs::absolute(folder)];
  if (!point.mounted) return;
  fs::rename(folder, ShelfOf(point));
  fs::create_directory(folder);
  point.mounted = false;
  WriteMountTable();
}

void DestroyVolume(const std::string& folder) {
  Unmount(folder);
  fs::remove_all(ShelfOf(mount_points.extract(fs::absolute(folder)).mapped()));
}

int DescribeVolume(const char* path, struct statfs* about) {
  if (syscall(SYS_statfs, path, about) != 0) return -1;
  const std::string within = fs::absolute(path).string() + "/";
  uint64_t volume = 0;
  for (const auto& [folder, point] : mount_points) {
    if (point.mounted && within.starts_with(folder + "/")) volume = point.volume;
  }
  std::memcpy(&about->f_fsid, &volume, sizeof volume);
  return 0;
}

}  // namespace kvloft::simulation
