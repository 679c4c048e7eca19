#include "server/numa/binding.h"

#include <linux/mempolicy.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdint>

#include "common/thread_pool.h"

namespace kvloft {
namespace {

constexpr int kMaxNodes = 1024;
constexpr int kMaskWordBits = 64;

void MoveThisThread(absl::Span<const int> cpus) {
  if (cpus.empty()) return;
  cpu_set_t set{};
  for (const int cpu : cpus) CPU_SET(cpu, &set);
  sched_setaffinity(0, sizeof set, &set);
}

}  // namespace

std::vector<int> CpusOfThisThread() {
  std::vector<int> cpus;
  cpu_set_t set{};
  if (sched_getaffinity(0, sizeof set, &set) != 0) return cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &set)) cpus.push_back(cpu);
  }
  return cpus;
}

int ChecksumThreadsPerDevice() { return std::clamp(UsableCores() / 2, 1, 4); }

bool HasMemoryPolicy() {
  int mode = MPOL_DEFAULT;
  return syscall(SYS_get_mempolicy, &mode, nullptr, 0UL, nullptr, 0UL) == 0 && mode != MPOL_DEFAULT;
}

OnCpus::OnCpus(absl::Span<const int> cpus) {
  if (!cpus.empty()) former_cpus_ = CpusOfThisThread();
  if (!former_cpus_.empty()) MoveThisThread(cpus);
}

OnCpus::~OnCpus() { MoveThisThread(former_cpus_); }

bool TakePagesFrom(absl::Span<const int> nodes, Bytes bytes) {
  std::array<uint64_t, kMaxNodes / kMaskWordBits> mask{};
  for (const int node : nodes) {
    if (node < kMaxNodes) mask[node / kMaskWordBits] |= uint64_t{1} << (node % kMaskWordBits);
  }
  // We avoid MPOL_BIND, under which a full node would invoke the OOM killer. The + 1 is needed
  // because the kernel reads one bit fewer than it is told.
  return syscall(SYS_mbind, bytes.data(), bytes.size(), uint64_t{MPOL_INTERLEAVE}, mask.data(),
                 uint64_t{kMaxNodes + 1}, 0UL) == 0;
}

}  // namespace kvloft
