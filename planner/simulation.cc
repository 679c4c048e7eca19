#include "planner/simulation.h"

#include <algorithm>
#include <bit>
#include <deque>
#include <utility>

#include "server/policy/reuse_predictor.h"
#include "server/policy/simulated_tier.h"
#include "workload/progress.h"

namespace kvloft::plan {
namespace {

// Cuts prompts into runs of tokens, each of which a simulated tier holds or lacks as a whole. Runs
// grow with their position, so a prompt needs few of them and the relative error is the same at any
// length. A prompt includes a run if it reaches the run's middle, which makes sizes right on
// average. The last run ends with the longest prompt, so prompts that all have one length are
// exact.
class Grid {
 public:
  // There are 2^`bits` runs in each doubling of the position.
  Grid(uint64_t least_tokens, int bits, uint64_t longest_tokens) {
    for (uint64_t end = 0; end < longest_tokens;) {
      const uint64_t tokens =
          std::min(std::max(least_tokens, std::bit_floor(end) >> bits), longest_tokens - end);
      middles_.push_back(end + tokens / 2);
      begins_.push_back(end += tokens);
    }
  }

  size_t RunsIn(uint64_t tokens) const {
    return std::ranges::lower_bound(middles_, tokens) - middles_.begin();
  }
  uint64_t begin(size_t run) const { return begins_[run]; }
  uint64_t middle(size_t run) const { return middles_[run]; }

 private:
  std::vector<uint64_t> begins_ = {0};
  std::vector<uint64_t> middles_;
};

// Returns the finest grid that stays within `max_steps`. The second coarsest may exceed it fourfold
// before the coarsest is used.
Grid ChooseGrid(const Deployment& deployment, absl::Span<const TraceRequest> trace,
                const SimulationOptions& options) {
  const uint64_t longest = KeyedTokens(*std::ranges::max_element(trace, {}, KeyedTokens));
  const auto steps_of = [&](const Grid& grid) {
    uint64_t steps = 0;
    for (size_t i = 0; i < trace.size(); ++i) {
      // A run costs one step each in the reuse predictor, the GPU, the pool and every other tier.
      steps += (grid.RunsIn(KeyedTokens(trace[i])) + 1) *
               (3 + deployment.tiers.size() +
                (i < kCurveRequests ? options.capacities_bytes.size() : 0));
    }
    return steps;
  };
  if (Grid grid(64, 6, longest); steps_of(grid) <= options.max_steps) return grid;
  for (int bits = 6; bits > 0; --bits) {
    Grid grid(kTraceChunkTokens, bits, longest);
    if (steps_of(grid) <= options.max_steps * (bits == 1 ? 4 : 1)) return grid;
  }
  return {kTraceChunkTokens, 0, longest};
}

// The simulated tiers count in KiB.
uint32_t Kibibytes(uint64_t size_bytes) {
  return std::clamp<uint64_t>((size_bytes + kKiB / 2) / kKiB, 1, UINT32_MAX);
}

struct Replica {
  Replica(const Deployment& deployment, const SimulationOptions& options)
      : gpu(Policy::kLru, static_cast<uint64_t>(deployment.GpuBytes()) / kKiB),
        memory(deployment.policy, deployment.memory_bytes / kKiB) {
    for (const Candidate& tier : deployment.tiers) {
      tiers.emplace_back(deployment.policy, tier.size_bytes / kKiB);
    }
    for (const uint64_t size_bytes : options.capacities_bytes) {
      curve.emplace_back(deployment.policy, size_bytes / kKiB);
    }
  }

  // LRU models vLLM, which frees a request's blocks tail first and reuses the oldest.
  SimulatedTier gpu;
  SimulatedTier memory;
  std::deque<SimulatedTier> tiers;  // For a shared tier, only the first replica's entry is used.
  std::deque<SimulatedTier> curve;
};

class Simulator {
 public:
  Simulator(const Deployment& deployment, const SimulationOptions& options, Grid grid)
      : deployment_(deployment), kv_(deployment.kv), grid_(std::move(grid)) {
    for (uint32_t i = 0; i < deployment.replicas; ++i) replicas_.emplace_back(deployment, options);
    result_.scenarios.resize(2 + deployment.tiers.size());
    result_.hit_tokens_by_capacity.resize(options.capacities_bytes.size());
  }

  void Cover(uint64_t runs) { predictor_.Cover(runs); }

  void Play(uint64_t number, const TraceRequest& request, const Reuse& reuse) {
    Replica& replica = replicas_[ChainHash(number, 0) % replicas_.size()];
    if (number >= kCurveRequests) replica.curve.clear();
    BuildChain(request, reuse);
    LookUp(replica);
    Store(number, request, replica);
  }

  Simulation Result() && { return std::move(result_); }

 private:
  SimulatedTier& TierOf(Replica& replica, size_t index) {
    return (deployment_.tiers[index].shared ? replicas_[0] : replica).tiers[index];
  }

  // Builds the request's chain of runs. Windows and states count only at the end of the prompt,
  // since that is the only place where the connector stores them.
  void BuildChain(const TraceRequest& request, const Reuse& reuse) {
    tokens_ = request.input_tokens;
    seen_tokens_ = std::min(uint64_t{reuse.chunks} * kTraceChunkTokens, tokens_);
    seen_runs_ = grid_.RunsIn(seen_tokens_);
    const std::vector<uint64_t> hashes = HashesOf(request);
    const uint32_t runs = grid_.RunsIn(KeyedTokens(request));
    const uint64_t end = grid_.begin(runs);
    chain_.clear();
    for (uint32_t run = 0; run < runs; ++run) {
      const uint64_t later_bytes =
          run + 1 < runs ? kv_.RestoredBytes(end - grid_.begin(run + 1)) : 0;
      chain_.push_back({ChainHash(hashes[grid_.middle(run) / kTraceChunkTokens], run), run,
                        Kibibytes(kv_.RestoredBytes(end - grid_.begin(run)) - later_bytes)});
    }
  }

  // Returns the first run from `run` on that neither tier holds. `second` may be null.
  size_t HeldUntil(size_t run, const SimulatedTier& first, const SimulatedTier* second) const {
    while (run < seen_runs_ && (first.Contains(chain_[run].hash) ||
                                (second != nullptr && second->Contains(chain_[run].hash)))) {
      ++run;
    }
    return run;
  }

  uint64_t TokensBefore(size_t run) const {
    return run == seen_runs_ ? seen_tokens_ : grid_.begin(run);
  }

  // The hit stops short of the last token, which the engine always computes.
  uint64_t HitEnd(size_t run, uint64_t step_tokens) const {
    const uint64_t end = std::min(TokensBefore(run), std::max<uint64_t>(tokens_, 1) - 1);
    return end - end % step_tokens;
  }

  void LookUp(Replica& replica) {
    gpu_runs_ = HeldUntil(0, replica.gpu, nullptr);
    gpu_tokens_ = HitEnd(gpu_runs_, kv_.gpu_step_tokens);
    Compute(gpu_tokens_, result_.scenarios[0]);
    Serve(replica.memory, nullptr, nullptr, result_.scenarios[1]);
    for (size_t i = 0; i < deployment_.tiers.size(); ++i) {
      Serve(replica.memory, &TierOf(replica, i), &deployment_.tiers[i], result_.scenarios[2 + i]);
    }
    for (size_t i = 0; i < replica.curve.size(); ++i) {
      const size_t runs = HeldUntil(gpu_runs_, replica.curve[i], nullptr);
      result_.hit_tokens_by_capacity[i] += std::max(HitEnd(runs, kv_.chunk_tokens), gpu_tokens_);
    }
  }

  void Compute(uint64_t begin, Outcome& outcome) const {
    const PrefillCurve& prefill = deployment_.prefill;
    outcome.gpu_tokens += gpu_tokens_;
    outcome.compute_seconds += prefill.fixed_seconds + prefill.Seconds(begin, tokens_);
  }

  void Serve(const SimulatedTier& memory, const SimulatedTier* tier, const Candidate* candidate,
             Outcome& outcome) const {
    const size_t runs = HeldUntil(gpu_runs_, memory, tier);
    const uint64_t end = HitEnd(runs, kv_.chunk_tokens);
    if (end <= gpu_tokens_) return Compute(gpu_tokens_, outcome);
    uint64_t tier_tokens = 0;
    for (size_t run = gpu_runs_; tier != nullptr && run < runs; ++run) {
      if (memory.Contains(chain_[run].hash)) continue;
      tier_tokens += std::min(TokensBefore(run + 1), end) - std::min(TokensBefore(run), end);
    }
    const uint64_t tokens = end - gpu_tokens_;
    const auto size_bytes = static_cast<double>(kv_.RestoredBytes(tokens));
    const double tier_bytes = size_bytes * tier_tokens / tokens;
    const StorageSpeed speed = tier_tokens > 0 ? candidate->speed : StorageSpeed();
    const double seconds = deployment_.restore_overhead_seconds +
                           speed.p50_seconds.value_or(speed.p99_seconds.value_or(0)) +
                           tier_bytes / deployment_.BytesPerSecond(candidate) +
                           (size_bytes - tier_bytes) / deployment_.BytesPerSecond(nullptr);
    // A hit that is quicker to compute is not restored, but its leading part in memory may still
    // be.
    if (seconds >= deployment_.prefill.Seconds(gpu_tokens_, end)) {
      return tier_tokens > 0 ? Serve(memory, nullptr, nullptr, outcome)
                             : Compute(gpu_tokens_, outcome);
    }
    Compute(end, outcome);
    outcome.memory_tokens += tokens - tier_tokens;
    outcome.tier_tokens += tier_tokens;
    outcome.restore_seconds += seconds;
    outcome.tier_read_bytes += tier_bytes;
  }

  // The partial chunk at the end of a prompt takes space although the trace never reuses it. On the
  // GPU, so does the answer.
  void Store(uint64_t number, const TraceRequest& request, Replica& replica) {
    const uint32_t runs = chain_.size();
    const auto set_tail = [&](uint64_t end) {
      chain_.resize(runs);
      const uint64_t tokens = end - std::min(end, KeyedTokens(request));
      if (tokens == 0) return;
      chain_.push_back({ChainHash(~number, runs), runs, Kibibytes(tokens * kv_.bytes_per_token)});
    };
    const uint64_t gpu_end = tokens_ + request.output_tokens;
    set_tail(gpu_end - gpu_end % kv_.gpu_step_tokens);
    replica.gpu.Store(chain_, Access());
    set_tail(tokens_ - tokens_ % kv_.chunk_tokens);
    std::vector<uint64_t> hashes(chain_.size());
    std::ranges::transform(chain_, hashes.begin(), &SimulatedChunk::hash);
    const Access use = predictor_.Begin(hashes);
    replica.memory.Store(chain_, use);
    for (size_t i = 0; i < deployment_.tiers.size(); ++i) TierOf(replica, i).Store(chain_, use);
    for (SimulatedTier& tier : replica.curve) tier.Store(chain_, use);
  }

  const Deployment& deployment_;
  const KvSize& kv_;
  const Grid grid_;
  ReusePredictor predictor_;
  std::deque<Replica> replicas_;
  Simulation result_;

  // These describe the request that is being played.
  std::vector<SimulatedChunk> chain_;
  uint64_t tokens_ = 0;
  uint64_t seen_tokens_ = 0;  // The leading tokens that an earlier request also had.
  size_t seen_runs_ = 0;
  uint64_t gpu_tokens_ = 0;
  size_t gpu_runs_ = 0;
};

}  // namespace

uint64_t KeyedTokens(const TraceRequest& request) {
  return std::min(request.input_tokens, request.chunk_ids.size() * kTraceChunkTokens);
}

Simulation Simulate(const Deployment& deployment, absl::Span<const TraceRequest> trace,
                    absl::Span<const Reuse> reuse, const SimulationOptions& options) {
  Simulator simulator(deployment, options, ChooseGrid(deployment, trace, options));
  uint64_t largest_bytes = deployment.memory_bytes;
  for (const Candidate& tier : deployment.tiers) {
    largest_bytes = std::max(largest_bytes, tier.size_bytes);
  }
  simulator.Cover(largest_bytes / (deployment.kv.chunk_tokens * deployment.kv.bytes_per_token));
  ProgressBar progress("Simulating", options.show_progress ? trace.size() : 0);
  for (size_t i = 0; i < trace.size(); ++i) {
    simulator.Play(i, trace[i], reuse[i]);
    progress.Show(i);
  }
  return std::move(simulator).Result();
}

}  // namespace kvloft::plan
