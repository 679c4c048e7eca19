#include "server/rpc/buffer_budget.h"

#include <utility>

namespace kvloft {

void BufferBudget::Return::operator()(const std::byte* data) {
  delete[] data;
  claim = nullptr;
  budget->returned_.SignalAll();
}

absl::StatusOr<BufferBudget::Buffer> BufferBudget::Take(absl::string_view tenant,
                                                        uint64_t size_bytes,
                                                        absl::FunctionRef<bool()> give_up) {
  while (true) {
    absl::StatusOr<Shares::Claim> claim = bytes_.Take(tenant, size_bytes);
    if (claim.ok()) return Buffer(new std::byte[size_bytes], {this, *std::move(claim)});
    if (give_up()) return claim.status();
    MutexLock lock(mutex_);
    returned_.WaitFor(mutex_, absl::Milliseconds(50));  // Also makes up for a missed signal.
  }
}

}  // namespace kvloft
