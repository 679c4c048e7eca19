// Divides the memory that the daemon's limits leave beside the pool between the process's
// MemoryBudget and the messages of calls. docs/internals/resource-limits.md has the shares. One
// thread at a time may call it.
#pragma once

#include <cstdint>

#include "absl/time/time.h"
#include "server/tiers/pool/memory_limits.h"
#include "server/tiers/pool/pool.h"

namespace kvloft {

class MemoryPlan {
 public:
  // Sets the budget's limit. Create it once the pool and the tiers are open, and before the cache
  // exists. The pool must outlive it.
  explicit MemoryPlan(const Pool& pool);

  // The memory for connections, streams and their messages.
  uint64_t message_bytes() const { return message_bytes_; }

  // Reads the available memory, at most once a second, and raises the budget if there is more now.
  // So a start during a shortage of memory does not keep the indexes and buffers small for good.
  void Tick(absl::Time now);

 private:
  const Pool& pool_;
  MemoryLimits limits_;
  uint64_t message_bytes_ = 0;
  absl::Time next_reading_ = absl::InfinitePast();
};

}  // namespace kvloft
