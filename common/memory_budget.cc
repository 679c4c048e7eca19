#include "common/memory_budget.h"

#include <algorithm>

#include "common/size.h"

namespace kvloft {
namespace {

// The indexes leave a quarter of the budget to the buffers, or this much if that is less.
constexpr uint64_t kMostLeftToBuffersBytes = kGiB;
// An index may have a 32nd of the budget, or this much, even where the others have had their part.
// Otherwise the index of a large drive would leave none to a pool that starts empty.
constexpr uint64_t kMostAssuredToIndexBytes = 128 * kMiB;
constexpr uint64_t kPlentifulBudgetBytes = 4 * kGiB;
constexpr uint64_t kLeastScaledBound = uint64_t{1} << 18;

}  // namespace

void MemoryBudget::GiveBack::operator()(MemoryBudget* budget) const {
  if (of_index) budget->index_bytes_ -= size_bytes;
  budget->used_bytes_ -= size_bytes;
}

MemoryBudget& MemoryBudget::OfProcess() {
  static constinit MemoryBudget budget;
  return budget;
}

uint64_t MemoryBudget::largest_buffer_bytes() const {
  return limit_bytes() - std::min(limit_bytes(), index_bytes());
}

MemoryBudget::Claim MemoryBudget::TakeForBuffer(uint64_t size_bytes) {
  for (uint64_t used_bytes = used_bytes_; used_bytes + size_bytes <= limit_bytes();) {
    if (used_bytes_.compare_exchange_weak(used_bytes, used_bytes + size_bytes)) {
      return {this, {.size_bytes = size_bytes, .of_index = false}};
    }
  }
  return nullptr;
}

bool MemoryBudget::IndexMayGrow(uint64_t held_bytes, uint64_t more_bytes) const {
  const uint64_t limit = limit_bytes();
  if (held_bytes < std::min(limit / 32, kMostAssuredToIndexBytes)) return true;
  return used_bytes_ + more_bytes <= limit &&
         index_bytes() + more_bytes <= limit - std::min(limit / 4, kMostLeftToBuffersBytes);
}

MemoryBudget::Claim MemoryBudget::TakeForIndex(uint64_t size_bytes) {
  used_bytes_ += size_bytes;
  index_bytes_ += size_bytes;
  return {this, {.size_bytes = size_bytes, .of_index = true}};
}

uint64_t MemoryBudget::ScaledBound(uint64_t most) const {
  const uint64_t limit_mib = std::min(limit_bytes(), kPlentifulBudgetBytes) / kMiB;
  return std::max(most * limit_mib / (kPlentifulBudgetBytes / kMiB),
                  std::min(most, kLeastScaledBound));
}

}  // namespace kvloft
