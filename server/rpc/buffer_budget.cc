#include "server/rpc/buffer_budget.h"

#include "absl/strings/str_cat.h"
#include "common/size.h"

namespace kvloft {

void BufferBudget::Return::operator()(const std::byte* data) const {
  delete[] data;
  MutexLock lock(budget->mutex_);
  budget->used_bytes_ -= size_bytes;
  budget->returned_.SignalAll();
}

absl::StatusOr<BufferBudget::Buffer> BufferBudget::Take(uint64_t size_bytes,
                                                        absl::FunctionRef<bool()> give_up) {
  while (!TryReserve(size_bytes)) {
    if (give_up()) {
      return absl::ResourceExhaustedError(absl::StrCat("other Put and Get calls hold all ",
                                                       FormatSize(limit_bytes_),
                                                       " of their buffers; try again"));
    }
  }
  return Buffer(new std::byte[size_bytes], {this, size_bytes});
}

bool BufferBudget::TryReserve(uint64_t size_bytes) {
  MutexLock lock(mutex_);
  if (used_bytes_ + size_bytes > limit_bytes_) returned_.WaitFor(mutex_, absl::Milliseconds(50));
  if (used_bytes_ + size_bytes > limit_bytes_) return false;
  used_bytes_ += size_bytes;
  return true;
}

}  // namespace kvloft
