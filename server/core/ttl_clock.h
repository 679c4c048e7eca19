// The time of day for the TTL. Any thread may call it.
//
// It always reads what the system's clock does, because a step back may be a correction, and a
// daemon that ignored it would go on expiring the fleet's fresh chunks. So that a step back does
// not lengthen lives either, it remembers each setting that the clock has had during this run, and
// ages a chunk that was stamped under an earlier one by the steady clock.
//
// A wrong clock is usually corrected within moments, as by NTP after a boot. So a setting is
// trusted only once it has lasted for a grace period: a tenth of the TTL, and 10 minutes at most.
// Until then it decides what is served, but not what is erased.
#pragma once

#include <deque>
#include <memory>

#include "absl/time/time.h"
#include "common/clock.h"
#include "common/mutex.h"

namespace kvloft {

class TtlClock {
 public:
  // How far another daemon's clock may be ahead. Its chunks then live that much longer here.
  static constexpr absl::Duration kMaxSkew = absl::Minutes(1);

  struct Age {
    absl::Duration by_clock;  // As the time of day has it. It may be negative.
    // With the time by which the clock has been set back since. Never less than by_clock.
    absl::Duration at_most;
    bool trusted = false;  // Whether the present setting has lasted for the grace period.
    absl::Duration setting_lasted;
  };

  // Null stands for the system's clock. `steady` is only read here.
  TtlClock(std::shared_ptr<const Clock> wall, const Clock& steady);

  absl::Time Now() const;
  // `ttl` is the chunk's. It decides what to assume where two settings have shown the same time.
  Age AgeOf(absl::Time stored_at, absl::Duration ttl) const;

  // Compares the clocks. The owner calls it often. True if the time of day has been set since.
  bool Follow(const Clock& steady);

 private:
  // A stretch of this run in which nobody set the clock.
  struct Setting {
    absl::Time first;
    absl::Time last;
    absl::Duration lead;  // Of the time of day over the steady clock.
  };

  absl::Time ReadWall() const;
  const Setting& SettingOf(absl::Time stored_at, absl::Duration ttl) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Time Observe() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Begin(const Setting& setting) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::shared_ptr<const Clock> wall_;
  mutable Mutex mutex_;
  // The present one is the last.
  mutable std::deque<Setting> settings_ ABSL_GUARDED_BY(mutex_);
  mutable bool was_set_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Time followed_at_ ABSL_GUARDED_BY(mutex_);  // On the steady clock.
};

}  // namespace kvloft
