// Hands out buffers while each tenant's stay under its share of a limit, and all of them fit the
// process's MemoryBudget. Any thread may call it.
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
  struct Return {
    BufferBudget* budget;
    FairLimiter::Permit share;
    MemoryBudget::Claim memory;
    void operator()(const std::byte* data);
  };
  // Not zeroed. It must not outlive the budget.
  using Buffer = std::unique_ptr<std::byte[], Return>;

  // The limit is lower where the process has little memory.
  explicit BufferBudget(uint64_t limit_bytes);

  // Waits for room. ResourceExhausted if `give_up`, which is asked now and then, says so first, and
  // at once if the buffer can never fit.
  absl::StatusOr<Buffer> Take(absl::string_view tenant, uint64_t size_bytes,
                              absl::FunctionRef<bool()> give_up);

 private:
  absl::StatusOr<Buffer> TryTake(absl::string_view tenant, uint64_t size_bytes);

  MemoryBudget& memory_ = MemoryBudget::OfProcess();
  const uint64_t limit_bytes_;
  FairLimiter shares_;
  WaitingRoom waiting_;
};

}  // namespace kvloft
