// The time at which a call times out, on the monotonic clock. It is a plain value.
#pragma once

#include <algorithm>

#include "absl/time/time.h"
#include "common/clock.h"

namespace kvloft::client::internal {

class Deadline {
 public:
  // The timeout is capped at a year, because condition variables and gRPC need a finite time.
  explicit Deadline(absl::Duration timeout)
      : at_(SteadyClock().Now() + std::min(timeout, absl::Hours(24 * 365))) {}

  absl::Duration left() const { return std::max(at_ - SteadyClock().Now(), absl::ZeroDuration()); }
  bool passed() const { return left() == absl::ZeroDuration(); }

 private:
  absl::Time at_;
};

}  // namespace kvloft::client::internal
