// Hands out buffers while their sum stays under a limit. Any thread may call it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/mutex.h"

namespace kvloft {

class BufferBudget {
 public:
  struct Return {
    BufferBudget* budget;
    uint64_t size_bytes;
    void operator()(const std::byte* data) const;
  };
  // Not zeroed. It must not outlive the budget.
  using Buffer = std::unique_ptr<std::byte[], Return>;

  explicit BufferBudget(uint64_t limit_bytes) : limit_bytes_(limit_bytes) {}

  // Waits for room. ResourceExhausted if `give_up`, which is asked now and then, says so first.
  absl::StatusOr<Buffer> Take(uint64_t size_bytes, absl::FunctionRef<bool()> give_up);

 private:
  bool TryReserve(uint64_t size_bytes);

  const uint64_t limit_bytes_;
  Mutex mutex_;
  CondVar returned_;
  uint64_t used_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace kvloft
