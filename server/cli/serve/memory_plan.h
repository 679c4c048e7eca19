// Divides the memory that the daemon's limits leave beside the pool. docs/limits.md has the shares.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "server/tiers/pool/pool.h"

namespace kvloft {

// Sets the limit of the process's MemoryBudget, and returns how many bytes are left for the
// messages of calls. Call it once the pool and the tiers are open, and before the cache exists.
// InvalidArgument if the indexes of what they have adopted leave no room to serve.
absl::StatusOr<uint64_t> PlanMemory(const Pool& pool);

}  // namespace kvloft
