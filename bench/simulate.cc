#include "bench/simulate.h"

#include <cstring>
#include <string>
#include <vector>

#include "bench/engine_cache.h"
#include "server/policy/reuse_predictor.h"
#include "server/policy/simulated_tier.h"

namespace kvloft::bench {
namespace {

struct SimulatedChain {
  explicit SimulatedChain(absl::Span<const Key> keys) : hashes(keys.size()), chunks(keys.size()) {
    for (uint32_t position = 0; position < keys.size(); ++position) {
      std::memcpy(&hashes[position], keys[position].bytes.data(), sizeof(uint64_t));
      chunks[position] = {.hash = hashes[position], .position = position};
    }
  }

  std::vector<uint64_t> hashes;
  std::vector<SimulatedChunk> chunks;
};

class Simulation {
 public:
  explicit Simulation(const SimulateOptions& options)
      : policy_(options.policy),
        tier_(options.policy, options.chunks),
        engine_(options.engine_chunks) {
    predictor_.Cover(options.chunks + options.engine_chunks);
  }

  // Returns the end of the hit, and sets `engine_hit` to the part of it that the engine had.
  size_t Play(absl::Span<const Key> keys, uint32_t& engine_hit) {
    const SimulatedChain chain(keys);
    uint32_t used = engine_hit = engine_.Begin(keys);
    const auto rest = absl::MakeConstSpan(chain.chunks).subspan(used);
    const size_t hit = tier_.Lookup(rest, predictor_.Begin(chain.hashes));
    // The engine makes room for a hit before it loads it, so for a moment the pool needs both.
    tier_.SetLeased(rest.first(hit), true);
    engine_.Allocate(keys, used, backend_).IgnoreError();  // The simulated calls cannot fail.
    tier_.SetLeased(rest.first(hit), false);
    const Access use = predictor_.Continue(chain.hashes);
    if (used < keys.size() || keys.empty()) {
      tier_.Store(chain.chunks, use);
    } else {
      // The daemon keeps its copies until it needs their room, which makes no difference to the
      // engine that holds them.
      tier_.Remove(chain.chunks);
    }
    engine_.End(keys, used, std::vector<std::string>(used, "origin"));
    return engine_hit + hit;
  }

 private:
  std::vector<float> Rank(absl::Span<const Key> keys) const {
    return predictor_.Rank(SimulatedChain(keys).hashes, policy_);
  }

  absl::Status Offer(absl::Span<const Key> keys) {
    const SimulatedChain offered(keys);
    tier_.Offer(offered.chunks, predictor_.LastUses(offered.hashes));
    return absl::OkStatus();
  }

  const Policy policy_;
  ReusePredictor predictor_;
  SimulatedTier tier_;
  EngineCache engine_;
  const EngineCache::Backend backend_{
      .rank = [this](absl::Span<const Key> keys) { return Rank(keys); },
      .offer =
          [this](absl::Span<const Key> chain, const std::vector<std::string>& origins) {
            return Offer(chain.last(origins.size()));
          }};
};

}  // namespace

SimulateResult Simulate(absl::Span<const TraceRequest> trace, const SimulateOptions& options) {
  SimulateResult result{.options = options, .requests = trace.size()};
  Simulation simulation(options);
  for (const TraceRequest& request : trace) {
    uint32_t engine_hit = 0;
    result.input_tokens += request.input_tokens;
    result.hit_tokens += simulation.Play(KeysOf(request), engine_hit) * kTraceChunkTokens;
    result.engine_hit_tokens += uint64_t{engine_hit} * kTraceChunkTokens;
  }
  return result;
}

}  // namespace kvloft::bench
