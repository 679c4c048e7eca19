// Engine memory that the CPU can reach. Worker threads make its copies.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/mapping.h"
#include "common/thread_pool.h"
#include "common/unique_fd.h"
#include "server/transfer/engine_memory.h"

namespace kvloft {

struct HostRegion {
  uint32_t descriptor_index = 0;
  uint64_t offset_bytes = 0;
  uint64_t size_bytes = 0;
};

// Maps a client's shared memory. Each descriptor must be a memfd that is sealed against shrinking,
// or else its owner could crash the daemon with SIGBUS. `staging_reason` is empty unless the memory
// is only the client's staging buffer. It may block, so do not call it on an RPC thread.
absl::StatusOr<std::shared_ptr<EngineMemory>> MapHostMemory(absl::Span<const UniqueFd> descriptors,
                                                            absl::Span<const HostRegion> regions,
                                                            ThreadPool& workers,
                                                            std::string staging_reason = "");

// Wraps the daemon's own memory as one region. `bytes` must stay valid while copies are in flight.
std::shared_ptr<EngineMemory> BorrowHostMemory(Bytes bytes, ThreadPool& workers);

}  // namespace kvloft
