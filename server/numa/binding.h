// Binds threads to CPUs and memory to NUMA nodes. All of it is best effort: containers often forbid
// these system calls, and then nothing changes. Any thread may call it.
#pragma once

#include <vector>

#include "absl/types/span.h"
#include "common/mapping.h"

namespace kvloft {

// Returns the CPUs in ascending order, or none if the kernel does not say.
std::vector<int> CpusOfThisThread();
// Returns how many threads compute checksums for one GPU or drive. A thread does about 17 GB/s, so
// four match a PCIe link. It is at most half of the cores, since more threads would only preempt
// and wake each other.
int ChecksumThreadsPerDevice();
// Returns whether the calling thread has a NUMA memory policy other than the default.
bool HasMemoryPolicy();

// While this guard exists, the calling thread runs on `cpus`, unless the list is empty. Threads
// that it starts meanwhile inherit that affinity permanently.
class OnCpus {
 public:
  explicit OnCpus(absl::Span<const int> cpus);
  OnCpus(const OnCpus&) = delete;
  OnCpus& operator=(const OnCpus&) = delete;
  ~OnCpus();

 private:
  std::vector<int> former_cpus_;
};

// Interleaves the future pages of `bytes` across `nodes`, falling back to other nodes when these
// are full. For a mapping of a tmpfs file, the policy applies however the file's pages are
// allocated. Returns false if the kernel refuses.
bool TakePagesFrom(absl::Span<const int> nodes, Bytes bytes);

}  // namespace kvloft
