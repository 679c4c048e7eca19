// An engine over one slow tier, on a simulated clock, with the daemon's own meter and choice.
//
// The tier serves 16 reads of 5 MB at a time. The engine runs one prefill at a time, oldest first
// among the requests whose loads have ended. Four requests in five have all but their last 200
// tokens on the tier; half are of 256 to 1,024 tokens, and half of 4,096 to 16,384.
#pragma once

#include <cstdint>

#include "absl/time/time.h"

namespace kvloft {

enum class Restore { kAuto, kAlways, kNever };

struct Serving {
  absl::Duration read_time;  // Each read takes from half of it to one and a half.
  uint32_t chunk_tokens = 0;
  // Arrivals are random, at this share of what the engine can compute without any cache.
  double load = 0;
  uint32_t requests = 0;
  uint64_t seed = 1;
};

absl::Duration MeanTtft(const Serving& serving, Restore restore);

}  // namespace kvloft
