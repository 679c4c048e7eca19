#include "server/tiers/pool/memory_limits.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "common/size.h"

namespace kvloft {
namespace {

namespace fs = std::filesystem;

std::optional<uint64_t> AvailableBytes(const fs::path& root) {
  std::ifstream file(root / "proc/meminfo");
  for (std::string line; std::getline(file, line);) {
    std::istringstream fields(line);
    std::string name;
    uint64_t size_kib = 0;
    if (fields >> name >> size_kib && name == "MemAvailable:") return size_kib * kKiB;
  }
  return std::nullopt;
}

// In a container only the upper part of the cgroup's path may exist, so missing files are normal.
void LowerToLimits(const fs::path& mount, fs::path cgroup, const char* file_name,
                   std::optional<uint64_t>& least_bytes) {
  for (cgroup = cgroup.relative_path();; cgroup = cgroup.parent_path()) {
    uint64_t limit_bytes = 0;
    if (std::ifstream(mount / cgroup / file_name) >> limit_bytes) {
      least_bytes = std::min(limit_bytes, least_bytes.value_or(UINT64_MAX));
    }
    if (cgroup.empty()) return;
  }
}

std::optional<uint64_t> CgroupBytes(const fs::path& root) {
  std::optional<uint64_t> least_bytes;
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    if (fields[1].empty()) {
      LowerToLimits(root / "sys/fs/cgroup", fields[2], "memory.max", least_bytes);
    } else if (absl::StrContains(fields[1], "memory")) {
      LowerToLimits(root / "sys/fs/cgroup/memory", fields[2], "memory.limit_in_bytes", least_bytes);
    }
  }
  return least_bytes;
}

}  // namespace

// Each page has an entry in the page table and one in the file's page cache, of about 8 bytes each.
uint64_t KernelBytesFor(uint64_t pool_bytes) { return pool_bytes / 256; }

uint64_t LeastBytesBesidePool(uint64_t pool_bytes) {
  // The daemon keeps a 16th of all that is beside the pool in reserve.
  return 30 * kMiB + KernelBytesFor(pool_bytes) / 15 * 16;
}

uint64_t LargestPoolBytes(uint64_t limit_bytes) {
  const uint64_t beside_bytes =
      std::max(std::min(128 * kMiB, limit_bytes / 4), LeastBytesBesidePool(limit_bytes));
  return limit_bytes - std::min(limit_bytes, beside_bytes);
}

MemoryLimits MemoryLimits::Read(const std::string& root) {
  return {.available_bytes = AvailableBytes(root), .cgroup_bytes = CgroupBytes(root)};
}

}  // namespace kvloft
