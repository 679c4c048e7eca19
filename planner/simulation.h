// Plays requests through models of the GPU's cache and of each tier, with the daemon's policy code
// and no bytes. Every store reaches every tier, so one pass serves all the scenarios.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "planner/inputs.h"
#include "workload/trace.h"

namespace kvloft::plan {

// The capacities take more time than all the rest, so a longer trace does without them.
inline constexpr size_t kCurveRequests = 100'000;

// Sums over all requests.
struct Outcome {
  uint64_t gpu_tokens = 0;
  uint64_t memory_tokens = 0;
  uint64_t tier_tokens = 0;
  double compute_seconds = 0;  // With the fixed part of each prefill.
  double restore_seconds = 0;
  double tier_read_bytes = 0;

  double seconds() const { return compute_seconds + restore_seconds; }
};

struct Simulation {
  // No offload, memory, and then memory with each candidate.
  std::vector<Outcome> scenarios;
  // What the GPU and one tier of each of the capacities hit together, of the first
  // kCurveRequests.
  std::vector<uint64_t> hit_tokens_by_capacity;
};

struct SimulationOptions {
  std::vector<uint64_t> capacities_bytes;
  // To keep within it, a larger trace is followed in longer runs of tokens, up to a point.
  uint64_t max_steps = 15'000'000;
  bool show_progress = false;
};

// Those that a later request may repeat.
uint64_t KeyedTokens(const TraceRequest& request);

// `reuse` is FindReuse(trace). A request's last id may also stand for a partial chunk.
Simulation Simulate(const Deployment& deployment, absl::Span<const TraceRequest> trace,
                    absl::Span<const Reuse> reuse, const SimulationOptions& options);

}  // namespace kvloft::plan
