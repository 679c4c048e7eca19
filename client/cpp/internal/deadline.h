// The moment at which a call gives up, on a clock that never steps.
#pragma once

#include <algorithm>

#include "absl/time/time.h"
#include "common/clock.h"

namespace kvloft::client::internal {

class Deadline {
 public:
  // A year stands in for ever, because the waits underneath need a finite time.
  explicit Deadline(absl::Duration timeout)
      : at_(SteadyClock().Now() + std::min(timeout, absl::Hours(24 * 365))) {}

  absl::Duration left() const { return std::max(at_ - SteadyClock().Now(), absl::ZeroDuration()); }
  bool passed() const { return left() == absl::ZeroDuration(); }

 private:
  absl::Time at_;
};

}  // namespace kvloft::client::internal
