#include "common/memory_budget.h"

#include <algorithm>

#include "common/size.h"

namespace kvloft {
namespace {

// From this limit on, only the indexes' share grows with it.
constexpr uint64_t kPlentifulBudgetBytes = 4 * kGiB;
constexpr uint64_t kMinScaledBound = uint64_t{1} << 18;
// This holds the largest namespace that the protocol allows.
constexpr uint64_t kMinNamespaceBytesPerTenant = 256 * kKiB;

struct BudgetShares {
  explicit BudgetShares(uint64_t limit_bytes) {
    const uint64_t base_bytes = std::min(limit_bytes, kPlentifulBudgetBytes);
    buffers = base_bytes / 4;
    histories = base_bytes / 8;
    small_indexes = base_bytes / 16;
    namespaces = base_bytes / 32;
    indexes = limit_bytes - buffers - histories - small_indexes - namespaces;
  }

  uint64_t buffers;
  uint64_t histories;
  uint64_t small_indexes;
  uint64_t namespaces;
  uint64_t indexes;
};

MemoryBudget::Claim Charge(std::atomic<uint64_t>& used_bytes, uint64_t size_bytes) {
  used_bytes += size_bytes;
  return {&used_bytes, {size_bytes}};
}

bool AddWithinLimit(std::atomic<uint64_t>& used_bytes, uint64_t more_bytes, uint64_t limit_bytes) {
  for (uint64_t seen_bytes = used_bytes; seen_bytes + more_bytes <= limit_bytes;) {
    if (used_bytes.compare_exchange_weak(seen_bytes, seen_bytes + more_bytes)) return true;
  }
  return false;
}

}  // namespace

MemoryBudget& MemoryBudget::OfProcess() {
  static constinit MemoryBudget budget;
  return budget;
}

uint64_t MemoryBudget::largest_buffer_bytes() const {
  const BudgetShares shares(limit_bytes());
  return shares.buffers + shares.indexes - std::min(shares.indexes, index_bytes_.load());
}

MemoryBudget::Claim MemoryBudget::TakeForBuffer(uint64_t size_bytes) {
  if (!AddWithinLimit(buffer_bytes_, size_bytes, largest_buffer_bytes())) return nullptr;
  return {&buffer_bytes_, {size_bytes}};
}

uint64_t MemoryBudget::index_excess_bytes() const {
  const uint64_t used_bytes = index_bytes_;
  return used_bytes - std::min(used_bytes, BudgetShares(limit_bytes()).indexes);
}

bool MemoryBudget::IndexMayGrow(uint64_t held_bytes, uint64_t more_bytes) const {
  return held_bytes == 0 || FitsIndexShare(more_bytes) ||
         FitsSmallIndexShare(held_bytes, more_bytes);
}

MemoryBudget::Claim MemoryBudget::GrowIndex(uint64_t held_bytes, uint64_t more_bytes) {
  const bool from_reserve =
      !FitsIndexShare(more_bytes) && FitsSmallIndexShare(held_bytes, more_bytes);
  return Charge(from_reserve ? small_index_bytes_ : index_bytes_, more_bytes);
}

MemoryBudget::Claim MemoryBudget::TakeForIndex(uint64_t size_bytes) {
  return Charge(index_bytes_, size_bytes);
}

// A history may grow to the size of what remains free, as a queue may under the dynamic thresholds
// of a shared-memory switch. So the first to grow leave memory for those that start later.
bool MemoryBudget::TryGrowHistory(Claim& claim, uint64_t more_bytes) {
  const uint64_t share_bytes = BudgetShares(limit_bytes()).histories;
  const uint64_t grown_bytes = (claim != nullptr ? claim.get_deleter().size_bytes : 0) + more_bytes;
  if (grown_bytes > share_bytes ||
      !AddWithinLimit(history_bytes_, more_bytes, share_bytes - grown_bytes)) {
    return false;
  }
  if (claim == nullptr) claim.reset(&history_bytes_);
  claim.get_deleter().size_bytes = grown_bytes;
  return true;
}

// The tenants of a FairLimiter together stay under twice its limit.
uint64_t MemoryBudget::namespace_bytes_per_tenant() const {
  return std::max(BudgetShares(limit_bytes()).namespaces / 2, kMinNamespaceBytesPerTenant);
}

uint64_t MemoryBudget::ScaledBound(uint64_t most) const {
  const uint64_t limit_mib = std::min(limit_bytes(), kPlentifulBudgetBytes) / kMiB;
  return std::max(most * limit_mib / (kPlentifulBudgetBytes / kMiB),
                  std::min(most, kMinScaledBound));
}

// An index cannot have the part of the share that buffers have borrowed.
bool MemoryBudget::FitsIndexShare(uint64_t more_bytes) const {
  const BudgetShares shares(limit_bytes());
  const uint64_t borrowed_bytes = std::max(buffer_bytes_.load(), shares.buffers) - shares.buffers;
  return index_bytes_ + borrowed_bytes + more_bytes <= shares.indexes;
}

// An index is small while it has less than half of the reserve.
bool MemoryBudget::FitsSmallIndexShare(uint64_t held_bytes, uint64_t more_bytes) const {
  const uint64_t share_bytes = BudgetShares(limit_bytes()).small_indexes;
  return held_bytes < share_bytes / 2 && small_index_bytes_ + more_bytes <= share_bytes;
}

}  // namespace kvloft
