// The time of day for the TTL. It follows the system's clock forward and never back, so no setting
// of that clock revives a chunk or lengthens its life while the daemon runs. Any thread may call
// it.
#pragma once

#include <algorithm>
#include <memory>
#include <utility>

#include "absl/time/clock.h"
#include "common/clock.h"
#include "common/mutex.h"

namespace kvloft {

class Calendar final : public Clock {
 public:
  // Null stands for the system's clock.
  explicit Calendar(std::shared_ptr<const Clock> wall) : wall_(std::move(wall)) {}

  absl::Time Now() const override {
    const absl::Time wall = wall_ != nullptr ? wall_->Now() : absl::Now();
    MutexLock lock(mutex_);
    return latest_ = std::max(latest_, wall);
  }

  // Keeps it going while the system's clock is behind. The owner calls it often.
  void Follow(const Clock& steady) {
    // In this order, so that a pause between the readings makes the lead smaller and not larger.
    const absl::Time day = Now();
    const absl::Time now = steady.Now();
    MutexLock lock(mutex_);
    lead_ = std::max(lead_, day - now);
    latest_ = std::max(latest_, now + lead_);
  }

 private:
  const std::shared_ptr<const Clock> wall_;
  mutable Mutex mutex_;
  mutable absl::Time latest_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  // The most that the time of day has been ahead of the steady clock.
  absl::Duration lead_ ABSL_GUARDED_BY(mutex_) = -absl::InfiniteDuration();
};

}  // namespace kvloft
