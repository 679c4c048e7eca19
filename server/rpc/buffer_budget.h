// Hands out buffers while each tenant's stay under its share of a limit. Any thread may call it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "common/mutex.h"
#include "server/cache/shares.h"

namespace kvloft {

class BufferBudget {
 public:
  struct Return {
    BufferBudget* budget;
    Shares::Claim claim;
    void operator()(const std::byte* data);
  };
  // Not zeroed. It must not outlive the budget.
  using Buffer = std::unique_ptr<std::byte[], Return>;

  explicit BufferBudget(uint64_t limit_bytes)
      : bytes_(limit_bytes, "bytes in the buffers of streams", "try again") {}

  // Waits for room. ResourceExhausted if `give_up`, which is asked now and then, says so first.
  absl::StatusOr<Buffer> Take(absl::string_view tenant, uint64_t size_bytes,
                              absl::FunctionRef<bool()> give_up);

 private:
  Shares bytes_;
  Mutex mutex_;
  CondVar returned_;
};

}  // namespace kvloft
