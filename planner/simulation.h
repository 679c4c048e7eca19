// Plays requests through models of the GPU's cache and of each tier, using the daemon's own
// eviction code and no data. Every store reaches every tier, so one pass serves all scenarios.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "planner/inputs.h"
#include "workload/trace.h"

namespace kvloft::plan {

// The capacity curve costs more time than everything else, so it covers only this many requests.
inline constexpr size_t kCurveRequests = 100'000;

// The fields are sums over all requests.
struct Outcome {
  uint64_t gpu_tokens = 0;
  uint64_t memory_tokens = 0;
  uint64_t tier_tokens = 0;
  double compute_seconds = 0;  // It includes the fixed part of each prefill.
  double restore_seconds = 0;
  double tier_read_bytes = 0;

  double seconds() const { return compute_seconds + restore_seconds; }
};

struct Simulation {
  // The order is: no offload, memory alone, and then memory with each candidate.
  std::vector<Outcome> scenarios;
  // For each capacity, the tokens that the GPU and one tier of that size hit together, in the first
  // kCurveRequests requests.
  std::vector<uint64_t> hit_tokens_by_capacity;
};

struct SimulationOptions {
  std::vector<uint64_t> capacities_bytes;
  // To stay within this budget, a larger trace is simulated in longer runs of tokens, up to a
  // point.
  uint64_t max_steps = 15'000'000;
  bool show_progress = false;
};

// Returns how many of the request's tokens have ids, and so may be repeated by a later request.
uint64_t KeyedTokens(const TraceRequest& request);

// `reuse` must be FindReuse(trace). A request's last id may also stand for a partial chunk.
Simulation Simulate(const Deployment& deployment, absl::Span<const TraceRequest> trace,
                    absl::Span<const Reuse> reuse, const SimulationOptions& options);

}  // namespace kvloft::plan
