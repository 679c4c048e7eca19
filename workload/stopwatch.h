// Timing for measurements: elapsed time, CPU time and rates.
#pragma once

#include <cstdint>
#include <ctime>

#include "absl/time/time.h"
#include "common/clock.h"

namespace kvloft {

// Measures the time since its construction.
class Stopwatch {
 public:
  absl::Duration elapsed() const { return SteadyClock().Now() - start_; }

 private:
  absl::Time start_ = SteadyClock().Now();
};

// Returns the CPU time used so far by this thread, or by the process that `clock` belongs to.
inline absl::Duration CpuTime(clockid_t clock = CLOCK_THREAD_CPUTIME_ID) {
  timespec time{};
  clock_gettime(clock, &time);
  return absl::DurationFromTimespec(time);
}

// Returns zero if no time was spent.
inline double BytesPerSecond(uint64_t size_bytes, absl::Duration time) {
  return time > absl::ZeroDuration() ? size_bytes / absl::ToDoubleSeconds(time) : 0;
}

}  // namespace kvloft
