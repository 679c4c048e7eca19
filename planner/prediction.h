// Predicts what each way of offloading would achieve, and recommends one.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/types/span.h"
#include "planner/inputs.h"
#include "workload/trace.h"

namespace kvloft::plan {

// Adding a tier is recommended only if it takes this share off the mean time to first token.
// Offloading chunks that nobody reads has been measured to add 9%.
inline constexpr double kWorthwhileGain = 0.1;

struct Crossover {
  std::string tier;
  // The prompt length that takes as long to compute as the 99th percentile of reading one block.
  std::optional<uint64_t> latency_tokens;
  // The shortest prompt that is quicker to restore than to compute, counting all of its bytes.
  std::optional<uint64_t> break_even_tokens;
};

// Returns the time to restore a whole prompt at the worst known latency, from a candidate or, if
// `tier` is null, from the pool.
double RestoreSeconds(const Deployment& deployment, const Candidate* tier, uint64_t tokens);
// The pool's crossover comes first.
std::vector<Crossover> FindCrossovers(const Deployment& deployment);

struct Scenario {
  double hit_rate() const { return gpu_hit_rate + memory_hit_rate + tier_hit_rate; }

  std::string name;
  // The hit rates are shares of all input tokens.
  double gpu_hit_rate = 0;
  double memory_hit_rate = 0;
  double tier_hit_rate = 0;
  double mean_ttft_seconds = 0;
  double requests_per_second = 0;  // The limit that prefill and storage set. Decoding is ignored.
};

struct CapacityPoint {
  uint64_t size_bytes = 0;
  double hit_rate = 0;  // It includes the GPU's own hits.
};

struct Prediction {
  uint64_t requests = 0;
  double mean_input_tokens = 0;
  uint64_t longest_input_tokens = 0;
  double unkeyed_share = 0;  // The share of tokens that have no id, and so never repeat.
  uint64_t users = 0;  // For a trace, the median number of requests between two uses of a prefix.
  double best_hit_rate = 0;  // The hit rate of a cache of unlimited size.
  // For that many users, the context lengths at which the GPU overflows and at which offloading
  // pays.
  std::optional<uint64_t> first_used_tokens;
  std::optional<uint64_t> first_pays_tokens;
  // The order is: no offload, memory alone, and then memory with each candidate.
  std::vector<Scenario> scenarios;
  size_t recommended = 0;
  // The modelled mean time to first token without offload, before calibration.
  double modelled_baseline_seconds = 0;
  std::vector<CapacityPoint> capacity_curve;
  // The smallest size on the curve whose hit rate is within one percentage point of the last.
  uint64_t enough_bytes = 0;
};

std::vector<TraceRequest> TraceOf(const Users& users);

// `users` is set if the trace was generated from them. `baseline_seconds` is the observed mean time
// to first token without offload. Whatever part of it the model does not explain is added to every
// scenario.
Prediction Predict(const Deployment& deployment, absl::Span<const TraceRequest> trace,
                   const std::optional<Users>& users, std::optional<double> baseline_seconds);

}  // namespace kvloft::plan
