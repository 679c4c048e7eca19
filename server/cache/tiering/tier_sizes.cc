#include "server/cache/tiering/tier_sizes.h"

#include <algorithm>
#include <utility>

namespace kvloft {

void TierSizes::Follow() {
  MutexLock lock(mutex_);
  std::vector<Size> sizes;
  for (Level level = kPoolLevel; level < tiers_.end_level(); ++level) {
    const TierState state = tiers_.StateAt(level);
    sizes.push_back({state.capacity_bytes, state.window_bytes, state.window_chunks});
  }
  if (sizes == sizes_) return;
  sizes_ = std::move(sizes);
  uint64_t above_bytes = 0;
  for (Level level = kPoolLevel; level < tiers_.end_level(); ++level) {
    const Size& size = sizes_[level];
    feedback_.accesses.SetCapacity(level, size.capacity_bytes);
    timed_pins_.SetCapacity(level, size.capacity_bytes);
    promoter_.SetWindow(level, {size.window_bytes, size.window_chunks});
    if (level != kPoolLevel) {
      feedback_.admission(level).SetSizes(size.capacity_bytes, above_bytes);
    }
    above_bytes = std::max(above_bytes, size.capacity_bytes);
  }
}

}  // namespace kvloft
