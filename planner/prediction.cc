#include "planner/prediction.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "absl/functional/function_ref.h"
#include "planner/simulation.h"

namespace kvloft::plan {
namespace {

constexpr uint64_t kLongestTokens = 1 << 21;
constexpr size_t kCurvePoints = 8;
constexpr uint64_t kSweepUsers = 64;
constexpr uint64_t kSweepTurns = 20;
constexpr uint64_t kSweepSteps = 400'000;

// Finds the first length from `tokens` on at which `holds` is true. It is an exponential search,
// followed by bisection down to the relative `precision`.
std::optional<uint64_t> FirstLength(uint64_t tokens, double precision,
                                    absl::FunctionRef<bool(uint64_t)> holds) {
  uint64_t below = tokens - 1;
  for (double stride = 1.0 / 32; !holds(tokens); stride = std::min(2 * stride, 0.5)) {
    if (tokens >= kLongestTokens) return std::nullopt;
    below = tokens;
    tokens += 1 + static_cast<uint64_t>(stride * tokens);
  }
  while (tokens - below > 1 + precision * tokens) {
    const uint64_t middle = std::midpoint(below, tokens);
    (holds(middle) ? tokens : below) = middle;
  }
  return tokens;
}

Crossover CrossoverOf(const Deployment& deployment, const Candidate* tier) {
  const auto compute_seconds = [&](uint64_t tokens) {
    return deployment.prefill.Seconds(0, tokens);
  };
  Crossover crossover{.tier = tier != nullptr ? tier->name : "memory"};
  if (tier != nullptr && tier->speed.p99_seconds) {
    crossover.latency_tokens = FirstLength(
        1, 0, [&](uint64_t tokens) { return compute_seconds(tokens) >= *tier->speed.p99_seconds; });
  }
  crossover.break_even_tokens = FirstLength(1, 0, [&](uint64_t tokens) {
    return compute_seconds(tokens) > RestoreSeconds(deployment, tier, tokens);
  });
  return crossover;
}

// Returns the median reuse distance, weighted by the number of reused chunks.
uint64_t MedianDistance(std::vector<Reuse> reuse) {
  std::ranges::sort(reuse, {}, &Reuse::distance);
  uint64_t total = 0;
  for (const Reuse& each : reuse) total += each.chunks;
  uint64_t passed = 0;
  for (const Reuse& each : reuse) {
    passed += each.chunks;
    if (2 * passed > total) return each.distance;
  }
  return 0;
}

std::optional<uint64_t> FirstUsed(const Deployment& deployment, uint64_t users) {
  return FirstLength(1, 0, [&](uint64_t tokens) {
    return static_cast<double>(deployment.kv.RestoredBytes(tokens)) * users > deployment.GpuBytes();
  });
}

// Returns the simplest scenario that no other beats by kWorthwhileGain.
size_t Choose(const std::vector<double>& seconds) {
  const auto pays = [&](size_t more, size_t less) {
    return seconds[more] < (1 - kWorthwhileGain) * seconds[less];
  };
  const size_t best = std::ranges::min_element(seconds) - seconds.begin();
  if (!pays(best, 0)) return 0;
  return pays(1, 0) && !pays(best, 1) ? 1 : best;
}

// Finds the context length from which offloading pays. To save time, many users are modelled by
// fewer, with proportionally smaller caches.
std::optional<uint64_t> FirstPays(Deployment deployment, Users users, uint64_t first_used_tokens) {
  const double scale = std::min(static_cast<double>(kSweepUsers) / users.count, 1.0);
  const auto shrink = [scale](uint64_t& amount) { amount = std::llround(scale * amount); };
  shrink(users.count);
  shrink(deployment.gpu_kv_bytes);
  shrink(deployment.memory_bytes);
  for (Candidate& tier : deployment.tiers) shrink(tier.size_bytes);
  users.turns = std::min(users.turns, kSweepTurns);
  // With several replicas a shared tier pays before any GPU is full.
  return FirstLength(deployment.replicas > 1 ? 1 : first_used_tokens, 0.01, [&](uint64_t tokens) {
    users.context_tokens = tokens;
    const std::vector<TraceRequest> trace = TraceOf(users);
    std::vector<Reuse> reuse(trace.size(), {static_cast<uint32_t>(trace[0].chunk_ids.size())});
    std::fill_n(reuse.begin(), users.count, Reuse());
    std::vector<double> seconds;
    for (const Outcome& outcome :
         Simulate(deployment, trace, reuse, {.max_steps = kSweepSteps}).scenarios) {
      seconds.push_back(outcome.seconds());
    }
    return Choose(seconds) > 0;
  });
}

// Returns a geometric series of sizes, from about the GPU's capacity to one that holds everything.
std::vector<uint64_t> CurveCapacities(const Deployment& deployment, double distinct_bytes) {
  const double low = std::min(deployment.GpuBytes(), distinct_bytes / 8);
  const double high = std::min(distinct_bytes, 1024 * deployment.GpuBytes());
  std::vector<uint64_t> capacities(kCurvePoints);
  for (size_t i = 0; i < kCurvePoints; ++i) {
    capacities[i] = std::llround(low * std::pow(high / low, i / (kCurvePoints - 1.0)));
  }
  return capacities;
}

Scenario ScenarioOf(const Deployment& deployment, size_t index, const Outcome& outcome,
                    double requests, double tokens) {
  const Candidate* tier = index >= 2 ? &deployment.tiers[index - 2] : nullptr;
  const double read_seconds = outcome.tier_read_bytes / deployment.BytesPerSecond(tier);
  const double busy_seconds =
      std::max(outcome.compute_seconds / deployment.replicas,
               read_seconds / (tier != nullptr && tier->shared ? 1 : deployment.replicas));
  return {.name = tier != nullptr ? "memory + " + tier->name
                                  : std::string(index == 0 ? "no offload" : "memory"),
          .gpu_hit_rate = outcome.gpu_tokens / tokens,
          .memory_hit_rate = outcome.memory_tokens / tokens,
          .tier_hit_rate = outcome.tier_tokens / tokens,
          .mean_ttft_seconds = outcome.seconds() / requests,
          .requests_per_second = requests / busy_seconds};
}

// Calibrates the scenarios to the observed baseline. Time that the model does not explain, such as
// queueing, is added to each. If the model is slower than the observation, all are scaled down.
void Anchor(double baseline_seconds, std::vector<Scenario>& scenarios) {
  const double modelled = scenarios[0].mean_ttft_seconds;
  for (Scenario& scenario : scenarios) {
    double& seconds = scenario.mean_ttft_seconds;
    seconds = baseline_seconds > modelled ? seconds + baseline_seconds - modelled
                                          : seconds * baseline_seconds / modelled;
  }
}

}  // namespace

double RestoreSeconds(const Deployment& deployment, const Candidate* tier, uint64_t tokens) {
  const StorageSpeed speed = tier != nullptr ? tier->speed : StorageSpeed();
  return deployment.restore_overhead_seconds +
         speed.p99_seconds.value_or(speed.p50_seconds.value_or(0)) +
         static_cast<double>(deployment.kv.RestoredBytes(tokens)) / deployment.BytesPerSecond(tier);
}

std::vector<Crossover> FindCrossovers(const Deployment& deployment) {
  std::vector<Crossover> crossovers = {CrossoverOf(deployment, nullptr)};
  for (const Candidate& tier : deployment.tiers) {
    crossovers.push_back(CrossoverOf(deployment, &tier));
  }
  return crossovers;
}

std::vector<TraceRequest> TraceOf(const Users& users) {
  const uint64_t chunks = (users.context_tokens + kTraceChunkTokens - 1) / kTraceChunkTokens;
  std::vector<TraceRequest> trace(users.count * users.turns);
  for (size_t i = 0; i < trace.size(); ++i) {
    trace[i] = {users.context_tokens, std::vector<uint64_t>(chunks, i % users.count)};
  }
  return trace;
}

Prediction Predict(const Deployment& deployment, absl::Span<const TraceRequest> trace,
                   const std::optional<Users>& users, std::optional<double> baseline_seconds) {
  const std::vector<Reuse> reuse = FindReuse(trace);
  double tokens = 0;
  uint64_t longest_tokens = 0;
  double unkeyed_tokens = 0;
  double seen_tokens = 0;
  double curve_tokens = 0;
  double distinct_bytes = 0;
  for (size_t i = 0; i < trace.size(); ++i) {
    const uint64_t input = trace[i].input_tokens;
    const uint64_t seen = std::min(uint64_t{reuse[i].chunks} * kTraceChunkTokens, input);
    tokens += input;
    longest_tokens = std::max(longest_tokens, input);
    unkeyed_tokens += input - KeyedTokens(trace[i]);
    seen_tokens += seen;
    if (i >= kCurveRequests) continue;
    curve_tokens += input;
    if (seen < input) distinct_bytes += deployment.kv.RestoredBytes(input - seen);
  }
  // The simulation rounds prompts to whole runs of tokens, so the largest tier gets a margin.
  const SimulationOptions options{
      .capacities_bytes = CurveCapacities(deployment, 1.1 * distinct_bytes + kMiB),
      .show_progress = true};
  const Simulation simulation = Simulate(deployment, trace, reuse, options);

  Prediction prediction{.requests = trace.size(),
                        .mean_input_tokens = tokens / trace.size(),
                        .longest_input_tokens = longest_tokens,
                        .unkeyed_share = unkeyed_tokens / tokens,
                        .users = users ? users->count : MedianDistance(reuse),
                        .best_hit_rate = seen_tokens / tokens};
  for (const Outcome& outcome : simulation.scenarios) {
    prediction.scenarios.push_back(
        ScenarioOf(deployment, prediction.scenarios.size(), outcome, trace.size(), tokens));
  }
  // Choose before calibrating, because a long queue would hide the very gain that shortens it.
  std::vector<double> seconds(prediction.scenarios.size());
  std::ranges::transform(prediction.scenarios, seconds.begin(), &Scenario::mean_ttft_seconds);
  prediction.recommended = Choose(seconds);
  prediction.modelled_baseline_seconds = seconds[0];
  if (baseline_seconds) Anchor(*baseline_seconds, prediction.scenarios);

  for (size_t i = 0; i < kCurvePoints; ++i) {
    prediction.capacity_curve.push_back(
        {options.capacities_bytes[i],
         simulation.hit_tokens_by_capacity[i] / std::max(curve_tokens, 1.0)});
  }
  const double enough = prediction.capacity_curve.back().hit_rate - 0.01;
  prediction.enough_bytes = std::ranges::find_if(prediction.capacity_curve, [&](const auto& point) {
                              return point.hit_rate >= enough;
                            })->size_bytes;

  if (prediction.users > 0) prediction.first_used_tokens = FirstUsed(deployment, prediction.users);
  if (prediction.first_used_tokens) {
    prediction.first_pays_tokens =
        FirstPays(deployment, users.value_or(Users{.count = prediction.users}),
                  *prediction.first_used_tokens);
  }
  return prediction;
}

}  // namespace kvloft::plan
