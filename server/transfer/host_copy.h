// One batch of copies by the CPU. It is cut into short steps, each a task of its own, so that all
// workers share a large chunk and other work passes between its steps.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "common/size.h"
#include "common/thread_pool.h"
#include "server/transfer/engine_memory.h"

namespace kvloft {

// A step is at least so long, unless it is the only one, and less than twice that.
inline constexpr uint64_t kHostStepBytes = 2 * kMiB;

struct HostMove {
  std::byte* to;
  const std::byte* from;
  uint64_t size_bytes;
};

// As EngineMemory::Copy, but the caller must run or post the step that it returns. `show` may be
// null, and needs kOne otherwise.
[[nodiscard]] EngineMemory::Step StartHostCopy(ThreadPool& workers, std::vector<HostMove> moves,
                                               CopyThreads threads, EngineMemory::Show show,
                                               EngineMemory::Done done);

}  // namespace kvloft
