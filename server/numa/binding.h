// Asks the kernel to keep threads and memory in a place. It is all advice: containers often forbid
// these calls, and then nothing changes. Any thread may call it.
#pragma once

#include <vector>

#include "absl/types/span.h"
#include "common/mapping.h"

namespace kvloft {

// In order. Empty if the kernel does not say.
std::vector<int> CpusOfThisThread();
// For one GPU or drive. A thread checksums about 17 GB/s, and four keep up with a PCIe link.
// It is half of the cores at most, since more threads would only take turns and wake each other.
int ChecksumThreadsPerDevice();
// Whether the calling thread has a memory policy other than the default.
bool HasMemoryPolicy();

// While it exists, the calling thread runs on `cpus`, unless these are empty. The threads that it
// starts meanwhile stay there for good.
class OnCpus {
 public:
  explicit OnCpus(absl::Span<const int> cpus);
  OnCpus(const OnCpus&) = delete;
  OnCpus& operator=(const OnCpus&) = delete;
  ~OnCpus();

 private:
  std::vector<int> former_cpus_;
};

// Pages that `bytes` gets from now on come from `nodes` in turn, or from others once these are
// full. In a mapping of a tmpfs file that holds however the file gets them. False if refused.
bool TakePagesFrom(absl::Span<const int> nodes, Bytes bytes);

}  // namespace kvloft
