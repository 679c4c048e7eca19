// Detects that the traffic has changed, by comparing the recent reuses at each age with those that
// the forecast expected. Reuses that fail to come are evidence too, so a working set that has ended
// shows before the next one is reused. Not thread-safe.
#pragma once

#include <cstddef>

#include "server/policy/forecast.h"

namespace kvloft {

class ChangeDetector {
 public:
  void AddReuses(size_t bin, float reuses) { seen_[bin] += reuses; }
  void AddExpected(size_t bin, float reuses) { expected_[bin] += reuses; }

  // Ends a tick, in which this many reuses were expected at each age. Returns whether the traffic
  // has changed. It stays silent for a while after that, so that the forecast can catch up.
  bool EndTick(const ByAge& expected);

 private:
  float Surprise() const;

  // Both decay exponentially.
  ByAge seen_{};
  ByAge expected_{};
  Tick ticks_since_change_ = 0;
};

}  // namespace kvloft
