// How much memory this process can take before the kernel kills something.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace kvloft {

struct MemoryLimits {
  // `root` stands for "/", under which /proc and /sys/fs/cgroup are read.
  static MemoryLimits Read(const std::string& root = "/");

  std::optional<uint64_t> available_bytes;  // On the machine, without swapping.
  std::optional<uint64_t> cgroup_bytes;     // The least limit of this cgroup and those above it.
};

// What the kernel needs to map a pool of this size, and counts against the daemon's limit.
uint64_t KernelBytesFor(uint64_t pool_bytes);
// With less than this beside a pool of that size, the daemon cannot serve.
uint64_t LeastBytesBesidePool(uint64_t pool_bytes);
// The largest pool that leaves the daemon enough of a limit. It may be 0.
uint64_t LargestPoolBytes(uint64_t limit_bytes);

}  // namespace kvloft
