// Tells the parts of the cache how large each tier is, and how much to ask of it at a time. Both
// change when a tier opens late, and when a drive fails or returns. Any thread may call it.
#pragma once

#include <cstdint>
#include <vector>

#include "common/mutex.h"
#include "server/cache/feedback/feedback.h"
#include "server/cache/stack/tier_stack.h"
#include "server/cache/tiering/promoter.h"
#include "server/cache/tiering/timed_pins.h"

namespace kvloft {

class TierSizes {
 public:
  TierSizes(const TierStack& tiers, Feedback& feedback, TimedPins& timed_pins, Promoter& promoter)
      : tiers_(tiers), feedback_(feedback), timed_pins_(timed_pins), promoter_(promoter) {
    Follow();
  }

  // Reads the sizes, and passes them on if any has changed.
  void Follow();

 private:
  struct Size {
    friend bool operator==(const Size&, const Size&) = default;

    uint64_t capacity_bytes;
    uint64_t window_bytes;
    uint64_t window_chunks;
  };

  const TierStack& tiers_;
  Feedback& feedback_;
  TimedPins& timed_pins_;
  Promoter& promoter_;
  Mutex mutex_{LockRank::kTierSizes};
  std::vector<Size> sizes_ ABSL_GUARDED_BY(mutex_);  // By level.
};

}  // namespace kvloft
