// `kvloft-bench simulate`: plays a trace through the daemon's own eviction code, with no daemon and
// no bytes.
#pragma once

#include <cstdint>

#include "absl/types/span.h"
#include "server/policy/policy.h"
#include "workload/trace.h"

namespace kvloft::bench {

struct SimulateOptions {
  uint64_t chunks = 0;  // The size of the one tier.
  Policy policy = Policy::kAdaptive;
  uint64_t engine_chunks = 0;  // The size of an engine's own cache in front of it.
};

struct SimulateResult {
  SimulateOptions options;
  uint64_t requests = 0;
  uint64_t input_tokens = 0;
  uint64_t hit_tokens = 0;  // With the engine's.
  uint64_t engine_hit_tokens = 0;

  double HitRate() const { return ShareOf(hit_tokens); }
  double ShareOf(uint64_t tokens) const {
    return input_tokens == 0 ? 0 : static_cast<double>(tokens) / input_tokens;
  }
};

SimulateResult Simulate(absl::Span<const TraceRequest> trace, const SimulateOptions& options);

}  // namespace kvloft::bench
