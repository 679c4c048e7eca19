// Reads the counters of each tier from a daemon's status. The pool comes first.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/client.h"

namespace kvloft::bench {

struct TierCounters {
  std::string name;
  std::string type;
  uint64_t hit_tokens = 0;
  uint64_t read_bytes = 0;
  uint64_t written_bytes = 0;
  uint64_t backlog_bytes = 0;
  uint64_t chunks = 0;
};

// The list is never empty.
absl::StatusOr<std::vector<TierCounters>> ReadTierCounters(const client::Client& client);

}  // namespace kvloft::bench
