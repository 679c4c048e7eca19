// Time that never steps back. Only differences between its readings mean anything.
#pragma once

#include <chrono>

#include "absl/time/time.h"

namespace kvloft {

class Clock {
 public:
  virtual ~Clock() = default;
  virtual absl::Time Now() const = 0;
};

class SteadyClock final : public Clock {
 public:
  absl::Time Now() const override {
    return absl::UnixEpoch() +
           absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
  }
};

}  // namespace kvloft
