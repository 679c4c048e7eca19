#include "server/cli/serve/memory_plan.h"

#include <malloc.h>
#include <sys/stat.h>

#include <algorithm>

#include "common/log.h"
#include "common/memory_budget.h"
#include "common/size.h"
#include "common/status.h"
#include "server/rpc/server.h"
#include "server/tiers/pool/memory_limits.h"

namespace kvloft {
namespace {

// For the threads, the libraries and the tables whose size is fixed.
constexpr uint64_t kFixedBytes = 16 * kMiB;
// With less than this beside the pool, the daemon cannot afford what malloc keeps for later.
constexpr uint64_t kAmpleBytes = 4 * kGiB;

// The pool is faulted in in the background, so the machine's available memory still includes a
// part.
uint64_t BytesToFaultIn(const Pool& pool) {
  struct stat data{};
  const uint64_t held_bytes = stat(pool.files()[0].c_str(), &data) == 0 ? data.st_blocks * 512 : 0;
  return pool.memory().size() - std::min<uint64_t>(held_bytes, pool.memory().size());
}

uint64_t BytesBesidePool(const Pool& pool) {
  const auto less = [](uint64_t size_bytes, uint64_t taken_bytes) {
    return size_bytes - std::min(size_bytes, taken_bytes);
  };
  const uint64_t to_fault_in_bytes = BytesToFaultIn(pool);
  const MemoryLimits limits = MemoryLimits::Read();
  uint64_t least_bytes = less(limits.cgroup_bytes.value_or(UINT64_MAX), pool.memory().size());
  if (limits.available_bytes) {
    const uint64_t ours_bytes = *limits.available_bytes + MemoryBudget::OfProcess().index_bytes();
    least_bytes = std::min(least_bytes, less(ours_bytes, to_fault_in_bytes));
  }
  // The pool's size was chosen to leave this much, though others may have taken some since.
  return std::max(least_bytes, LeastBytesBesidePool(pool.memory().size()));
}

// By default glibc keeps freed blocks of up to 32 MiB, in a heap for each thread.
void ReturnFreedMemorySoon(uint64_t usable_bytes) {
  const int block_bytes = static_cast<int>(std::max(usable_bytes / 512, 128 * kKiB));
  mallopt(M_MMAP_THRESHOLD, block_bytes);
  mallopt(M_TRIM_THRESHOLD, 2 * block_bytes);
}

}  // namespace

absl::StatusOr<uint64_t> PlanMemory(const Pool& pool) {
  const uint64_t beside_bytes = BytesBesidePool(pool);
  // A 16th is given to nobody. It is for what grows with the load and is not counted, such as
  // stacks.
  const uint64_t usable_bytes =
      beside_bytes - beside_bytes / 16 - kFixedBytes - KernelBytesFor(pool.memory().size());
  MemoryBudget& budget = MemoryBudget::OfProcess();
  if (budget.index_bytes() > usable_bytes) {
    return InvalidArgument("the indexes of the adopted chunks take ",
                           FormatSize(budget.index_bytes()), ", but the memory limit leaves them ",
                           FormatSize(usable_bytes),
                           " beside the pool; raise the limit, or lower memory or a tier's size");
  }
  const uint64_t message_bytes = std::min(
      {usable_bytes / 3, RpcOptions::kAmpleMessageBytes, usable_bytes - budget.index_bytes()});
  budget.SetLimit(usable_bytes - message_bytes);
  if (usable_bytes < kAmpleBytes) ReturnFreedMemorySoon(usable_bytes);
  LogInfo("beside the pool there is room for ", FormatSize(beside_bytes), ", of which ",
          FormatSize(budget.limit_bytes()), " is for indexes and buffers and ",
          FormatSize(message_bytes), " for messages");
  return message_bytes;
}

}  // namespace kvloft
