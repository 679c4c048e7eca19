// What it costs an engine to compute tokens, as the engine has measured it.
#pragma once

#include <cstdint>

namespace kvloft {

struct PrefillCost {
  // Of the tokens from position `begin` to `end`.
  double Seconds(double begin, double end) const {
    return (end - begin) * (seconds_per_token + seconds_per_token_pair * (begin + end) / 2);
  }

  double seconds_per_token = 0;
  // What a token costs more for each token before it.
  double seconds_per_token_pair = 0;
  // Other requests that wait for their prefill.
  uint32_t waiting_requests = 0;
  // How likely a new request is to find the engine busy with prefill, from 0 to 1.
  double busy_share = 0;
};

}  // namespace kvloft
