// What each way of offloading would give, and which to choose.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/types/span.h"
#include "planner/inputs.h"
#include "workload/trace.h"

namespace kvloft::plan {

// More parts are worth having only if they take this share off the mean time to first token.
// Offloading what nobody reads has been measured to add 9%.
inline constexpr double kWorthwhileGain = 0.1;

struct Crossover {
  std::string tier;
  // The prompt that takes as long to compute as the 99th percentile of reading one block.
  std::optional<uint64_t> latency_tokens;
  // The shortest prompt that is restored sooner than computed, all its bytes counted.
  std::optional<uint64_t> break_even_tokens;
};

// Of a whole prompt, from a candidate or with none from the pool, at the worst latency known.
double RestoreSeconds(const Deployment& deployment, const Candidate* tier, uint64_t tokens);
// The pool first.
std::vector<Crossover> FindCrossovers(const Deployment& deployment);

struct Scenario {
  double hit_rate() const { return gpu_hit_rate + memory_hit_rate + tier_hit_rate; }

  std::string name;
  // Shares of all input tokens.
  double gpu_hit_rate = 0;
  double memory_hit_rate = 0;
  double tier_hit_rate = 0;
  double mean_ttft_seconds = 0;
  double requests_per_second = 0;  // What prefill and storage allow. Decoding is left out.
};

struct CapacityPoint {
  uint64_t size_bytes = 0;
  double hit_rate = 0;  // With the GPU's.
};

struct Prediction {
  uint64_t requests = 0;
  double mean_input_tokens = 0;
  uint64_t longest_input_tokens = 0;
  double unkeyed_share = 0;  // Of the tokens: those that have no id, and so never repeat.
  uint64_t users = 0;        // Of a trace: how many requests lie between a prefix's uses.
  double best_hit_rate = 0;  // Of a cache without bounds.
  // The contexts of that many users at which the GPU overflows, and offloading is worthwhile.
  std::optional<uint64_t> first_used_tokens;
  std::optional<uint64_t> first_pays_tokens;
  // No offload, memory, and then memory with each candidate.
  std::vector<Scenario> scenarios;
  size_t recommended = 0;
  double modelled_baseline_seconds = 0;  // Without offload, whatever was observed.
  std::vector<CapacityPoint> capacity_curve;
  // The least on the curve that comes within a point of its end.
  uint64_t enough_bytes = 0;
};

std::vector<TraceRequest> TraceOf(const Users& users);

// `users` is what the trace was made of, if it was. `baseline_seconds` is the mean time to first
// token that was observed without offload: what the model does not explain of it stays in every
// scenario.
Prediction Predict(const Deployment& deployment, absl::Span<const TraceRequest> trace,
                   const std::optional<Users>& users, std::optional<double> baseline_seconds);

}  // namespace kvloft::plan
