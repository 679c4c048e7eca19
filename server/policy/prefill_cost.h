// A model of the time that an engine takes to compute tokens, from the engine's own measurements. A
// token's cost rises linearly with its position, because it attends to all the tokens before it.
#pragma once

#include <cstdint>

namespace kvloft {

struct PrefillCost {
  // Returns the time to compute the tokens from position `begin` to `end`.
  double Seconds(double begin, double end) const {
    return (end - begin) * (seconds_per_token + seconds_per_token_pair * (begin + end) / 2);
  }

  double seconds_per_token = 0;
  // The extra time that a token takes for each token before it.
  double seconds_per_token_pair = 0;
  // The number of other requests that wait for their prefill.
  uint32_t waiting_requests = 0;
  // The probability that a new request finds the engine busy with prefill.
  double busy_share = 0;
};

}  // namespace kvloft
