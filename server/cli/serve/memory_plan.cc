#include "server/cli/serve/memory_plan.h"

#include <malloc.h>
#include <sys/stat.h>

#include <algorithm>
#include <optional>

#include "common/log.h"
#include "common/memory_budget.h"
#include "common/size.h"
#include "server/rpc/server.h"

namespace kvloft {
namespace {

// The threads, the libraries and the tables of fixed size take this much.
constexpr uint64_t kFixedBytes = 16 * kMiB;
// With less than this beside the pool, the daemon cannot afford malloc's cache of freed blocks.
constexpr uint64_t kAmpleBytes = 4 * kGiB;

// The pool is faulted in in the background, so the machine's available memory still includes the
// pages that it has yet to take.
uint64_t BytesToFaultIn(const Pool& pool) {
  struct stat data{};
  const uint64_t held_bytes = stat(pool.files()[0].c_str(), &data) == 0 ? data.st_blocks * 512 : 0;
  return pool.memory().size() - std::min<uint64_t>(held_bytes, pool.memory().size());
}

uint64_t BytesBesidePool(const Pool& pool, const MemoryLimits& limits) {
  const auto saturating_sub = [](uint64_t size_bytes, uint64_t taken_bytes) {
    return size_bytes - std::min(size_bytes, taken_bytes);
  };
  uint64_t least_bytes =
      saturating_sub(limits.cgroup_bytes.value_or(UINT64_MAX), pool.memory().size());
  if (limits.available_bytes) {
    const uint64_t ours_bytes = *limits.available_bytes + MemoryBudget::OfProcess().index_bytes();
    least_bytes = std::min(least_bytes, saturating_sub(ours_bytes, BytesToFaultIn(pool)));
  }
  // The daemon cannot serve with less, so it counts on this much even while the machine is short.
  return std::max(least_bytes, LeastBytesBesidePool(pool.memory().size()));
}

// By default glibc caches freed blocks of up to 32 MiB, in a heap for each thread.
void ReturnFreedMemorySoon(uint64_t usable_bytes) {
  const int block_bytes = static_cast<int>(std::max(usable_bytes / 512, 128 * kKiB));
  mallopt(M_MMAP_THRESHOLD, block_bytes);
  mallopt(M_TRIM_THRESHOLD, 2 * block_bytes);
}

// A 16th stays in reserve for what grows with the load and is not counted, such as stacks.
uint64_t UsableBytes(const Pool& pool, uint64_t beside_bytes) {
  return beside_bytes - beside_bytes / 16 - kFixedBytes - KernelBytesFor(pool.memory().size());
}

uint64_t MessageShareOf(uint64_t usable_bytes) {
  return std::min(usable_bytes / 3, RpcOptions::kAmpleMessageBytes);
}

}  // namespace

MemoryPlan::MemoryPlan(const Pool& pool) : pool_(pool), limits_(MemoryLimits::Read()) {
  const uint64_t beside_bytes = BytesBesidePool(pool, limits_);
  const uint64_t usable_bytes = UsableBytes(pool, beside_bytes);
  message_bytes_ = MessageShareOf(usable_bytes);
  MemoryBudget& budget = MemoryBudget::OfProcess();
  budget.SetLimit(usable_bytes - message_bytes_);
  // Adopted indexes are in memory already, so refusing to start would only make their chunks
  // unreachable. Up to half of the messages' share makes up for their excess.
  const uint64_t excess_bytes = budget.index_excess_bytes();
  const uint64_t covered_bytes = std::min(excess_bytes, message_bytes_ / 2);
  message_bytes_ -= covered_bytes;
  if (usable_bytes < kAmpleBytes) ReturnFreedMemorySoon(usable_bytes);
  LogInfo("beside the pool there is room for ", FormatSize(beside_bytes), ", of which ",
          FormatSize(budget.limit_bytes() + covered_bytes), " is for indexes and buffers and ",
          FormatSize(message_bytes_), " for messages");
  if (excess_bytes > covered_bytes) {
    LogWarning("the indexes of the adopted chunks take ", FormatSize(budget.index_bytes()),
               ", so under load the daemon may exceed its memory limit by ",
               FormatSize(excess_bytes - covered_bytes),
               "; raise the limit, or lower memory or a tier's size");
  }
}

// The budget is never lowered, because indexes and histories cannot give memory back.
void MemoryPlan::Tick(absl::Time now) {
  if (now < next_reading_) return;
  next_reading_ = now + absl::Seconds(1);
  // A reading can fail, as when the process is out of descriptors. That must not count as no limit.
  const std::optional<uint64_t> available_bytes = MemoryLimits::Read().available_bytes;
  if (!available_bytes) return;
  limits_.available_bytes = available_bytes;
  const uint64_t usable_bytes = UsableBytes(pool_, BytesBesidePool(pool_, limits_));
  MemoryBudget& budget = MemoryBudget::OfProcess();
  budget.SetLimit(std::max(budget.limit_bytes(), usable_bytes - MessageShareOf(usable_bytes)));
}

}  // namespace kvloft
