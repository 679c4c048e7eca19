// Allocates the buffers in which streams carry chunks. Each tenant's buffers stay under its fair
// share of a limit, and all of them fit the process's MemoryBudget. Any thread may call it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "common/fair_limiter.h"
#include "common/memory_budget.h"
#include "server/rpc/limits/waiting_room.h"

namespace kvloft {

class BufferBudget {
 public:
  struct Deleter {
    BufferBudget* budget;
    FairLimiter::Permit share;
    MemoryBudget::Claim memory;
    void operator()(const std::byte* data);
  };
  // A buffer's bytes are not zeroed. It must not outlive the BufferBudget.
  using Buffer = std::unique_ptr<std::byte[], Deleter>;

  // The limit in force is at most half of the MemoryBudget's.
  explicit BufferBudget(uint64_t limit_bytes);

  // Blocks until the buffer fits, and polls `stop_waiting` meanwhile. Returns ResourceExhausted
  // when that is true, or at once if the buffer would not fit even alone.
  absl::StatusOr<Buffer> Take(absl::string_view tenant, uint64_t size_bytes,
                              absl::FunctionRef<bool()> stop_waiting);

 private:
  absl::StatusOr<Buffer> TryTake(absl::string_view tenant, uint64_t size_bytes);

  MemoryBudget& memory_ = MemoryBudget::OfProcess();
  const uint64_t limit_bytes_;
  FairLimiter shares_;
  WaitingRoom waiting_;
};

}  // namespace kvloft
