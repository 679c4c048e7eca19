// Finds how much memory this process can take before the kernel's OOM killer acts, and how large a
// pool fits in that. Any thread may call it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace kvloft {

struct MemoryLimits {
  // `root` stands for "/", under which /proc and /sys/fs/cgroup are read.
  static MemoryLimits Read(const std::string& root = "/");

  std::optional<uint64_t> available_bytes;  // What the machine can give without swapping.
  std::optional<uint64_t> cgroup_bytes;     // The lowest limit of this cgroup and its ancestors.
};

// Returns the memory that the kernel needs to map a pool of this size. It counts towards the
// daemon's limit.
uint64_t KernelBytesFor(uint64_t pool_bytes);
// Returns the least memory that the daemon needs, in addition to the pool, in order to serve.
uint64_t LeastBytesBesidePool(uint64_t pool_bytes);
// Returns the largest pool that leaves the rest of the daemon enough of the limit. It may be 0.
uint64_t LargestPoolBytes(uint64_t limit_bytes);

}  // namespace kvloft
