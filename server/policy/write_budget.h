// Keeps what a tier is sent to a number of bytes a day. Not thread-safe.
//
// The allowance grows evenly, and at most six hours of it can be saved up. It starts with a
// minute's, so a restart gains next to nothing. A prompt is written whole or not at all: one that
// finds any allowance may overdraw it, and later ones wait until that is paid off.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "absl/time/time.h"

namespace kvloft {

class WriteBudget {
 public:
  WriteBudget(uint64_t bytes_per_day, absl::Time now);

  // All of it or nothing. `request` is not 0, and is the same for the stores of one prompt.
  bool Spend(uint64_t request, uint64_t size_bytes, absl::Time now);
  // Negative while it is overdrawn.
  double AllowanceBytes(absl::Time now) const;

 private:
  const double bytes_per_day_;
  double allowance_bytes_;
  absl::Time as_of_;
  std::array<uint64_t, 64> begun_{};  // The latest requests that it has paid for.
  size_t next_begun_ = 0;
};

}  // namespace kvloft
