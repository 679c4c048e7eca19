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

}  // namespace kvloft
