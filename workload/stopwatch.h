// The time since it was made.
#pragma once

#include <cstdint>

#include "absl/time/time.h"
#include "common/clock.h"

namespace kvloft {

class Stopwatch {
 public:
  absl::Duration elapsed() const { return SteadyClock().Now() - start_; }

 private:
  absl::Time start_ = SteadyClock().Now();
};

// Zero if no time was spent.
inline double BytesPerSecond(uint64_t size_bytes, absl::Duration time) {
  return time > absl::ZeroDuration() ? size_bytes / absl::ToDoubleSeconds(time) : 0;
}

}  // namespace kvloft
