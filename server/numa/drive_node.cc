#include "server/numa/drive_node.h"

#include <sys/stat.h>
#include <sys/sysmacros.h>

#include <filesystem>
#include <fstream>
#include <set>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "server/numa/sockets.h"

namespace kvloft {
namespace {

namespace fs = std::filesystem;

constexpr int kMaxStackedDevices = 8;

std::vector<fs::path> EntriesOf(const fs::path& folder) {
  std::vector<fs::path> entries;
  std::error_code error;
  for (fs::directory_iterator at(folder, error); !error && at != fs::directory_iterator();
       at.increment(error)) {
    entries.push_back(at->path());
  }
  return entries;
}

// Returns the devices under a virtual disk: the members of an array or volume, or the controllers
// of an NVMe subsystem, which sysfs lists beside its namespaces.
std::vector<fs::path> PartsOf(const fs::path& disk) {
  if (!absl::StartsWith(disk.parent_path().filename().string(), "nvme-subsys")) {
    return EntriesOf(disk / "slaves");
  }
  std::vector<fs::path> parts = EntriesOf(disk.parent_path());
  std::erase_if(parts, [](const fs::path& part) {
    std::error_code ignored;
    return !fs::exists(part / "transport", ignored);
  });
  return parts;
}

int NodeOfSysfsDevice(const fs::path& link, int depth) {
  std::error_code error;
  fs::path device = fs::canonical(link, error);
  if (error || depth > kMaxStackedDevices) return kUnknownNode;
  for (fs::path above = device; above.has_relative_path(); above = above.parent_path()) {
    if (int node = 0; std::ifstream(above / "numa_node") >> node) return node;
  }
  if (fs::exists(device / "partition", error)) device = device.parent_path();
  std::set<int> nodes;
  for (const fs::path& part : PartsOf(device)) nodes.insert(NodeOfSysfsDevice(part, depth + 1));
  return nodes.size() == 1 ? *nodes.begin() : kUnknownNode;
}

}  // namespace

int NodeOfBlockDevice(dev_t device, const std::string& sysfs) {
  return NodeOfSysfsDevice(absl::StrCat(sysfs, "/dev/block/", major(device), ":", minor(device)),
                           0);
}

int NodeOfFile(const std::string& path) {
  struct stat status{};
  return stat(path.c_str(), &status) == 0 ? NodeOfBlockDevice(status.st_dev) : kUnknownNode;
}

}  // namespace kvloft
