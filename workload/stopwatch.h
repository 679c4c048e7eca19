// Times that measurements take.
#pragma once

#include <cstdint>
#include <ctime>

#include "absl/time/time.h"
#include "common/clock.h"

namespace kvloft {

// The time since it was made.
class Stopwatch {
 public:
  absl::Duration elapsed() const { return SteadyClock().Now() - start_; }

 private:
  absl::Time start_ = SteadyClock().Now();
};

// What this thread has used so far, or the process whose clock it is.
inline absl::Duration CpuTime(clockid_t clock = CLOCK_THREAD_CPUTIME_ID) {
  timespec time{};
  clock_gettime(clock, &time);
  return absl::DurationFromTimespec(time);
}

// Zero if no time was spent.
inline double BytesPerSecond(uint64_t size_bytes, absl::Duration time) {
  return time > absl::ZeroDuration() ? size_bytes / absl::ToDoubleSeconds(time) : 0;
}

}  // namespace kvloft
