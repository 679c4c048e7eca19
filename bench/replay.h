// `kvloft-bench replay`: plays a trace through a running daemon and checks every loaded byte.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "bench/player.h"
#include "bench/tier_ledger.h"
#include "common/size.h"
#include "workload/trace.h"

namespace kvloft::bench {

struct ReplayOptions {
  std::string address;
  std::string name = "kvloft-bench";
  uint64_t chunk_bytes = 16 * kKiB;
  uint32_t concurrency = 1;
  bool read_only = false;
  uint64_t engine_chunks = 0;  // The size of an engine's own cache in front of the daemon.
  // It bounds each call, and the wait for a lost daemon to come back.
  absl::Duration timeout = absl::Seconds(30);
};

struct ReplayResult {
  uint64_t chunk_bytes = 0;
  uint64_t requests = 0;
  uint64_t input_tokens = 0;
  // Requests that had to wait for the daemon to come back.
  uint64_t interrupted_requests = 0;
  uint64_t offered_chunks = 0;
  // The sums over all requests. The load time is that of the requests that hit.
  Played played;
  absl::Duration time;
  std::vector<TierShare> tiers;

  double HitRate(uint64_t chunks) const {
    return input_tokens == 0 ? 0 : static_cast<double>(chunks * kTraceChunkTokens) / input_tokens;
  }
};

// Wrong chunks are part of the result, not an error.
absl::StatusOr<ReplayResult> Replay(absl::Span<const TraceRequest> trace,
                                    const ReplayOptions& options);

}  // namespace kvloft::bench
