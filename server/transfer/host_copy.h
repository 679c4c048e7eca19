// Runs one batch of CPU copies. The batch is cut into short steps, each a separate task, so that
// all workers can share a large chunk and other work can run between its steps.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "common/size.h"
#include "common/thread_pool.h"
#include "server/transfer/engine_memory.h"

namespace kvloft {

// A step is at least this long, unless it is the only one, and less than twice this long.
inline constexpr uint64_t kHostStepBytes = 2 * kMiB;

struct HostMove {
  std::byte* to;
  const std::byte* from;
  uint64_t size_bytes;
};

// Works like EngineMemory::Copy, but the caller must run or post the step that it returns. `show`
// may be null. If it is not, `threads` must be kOne.
[[nodiscard]] EngineMemory::Step StartHostCopy(ThreadPool& workers, std::vector<HostMove> moves,
                                               CopyThreads threads, EngineMemory::Show show,
                                               EngineMemory::Done done);

}  // namespace kvloft
