#include "bench/simulate.h"

#include <cstring>
#include <vector>

#include "server/policy/reuse_predictor.h"
#include "server/policy/simulated_tier.h"

namespace kvloft::bench {

SimulateResult Simulate(absl::Span<const TraceRequest> trace, const SimulateOptions& options) {
  SimulateResult result{.options = options, .requests = trace.size()};
  ReusePredictor predictor;
  predictor.Cover(options.chunks);
  SimulatedTier tier(options.policy, options.chunks);
  for (const TraceRequest& request : trace) {
    std::vector<uint64_t> hashes;
    std::vector<SimulatedChunk> chain;
    for (const Key& key : KeysOf(request)) {
      std::memcpy(&hashes.emplace_back(), key.bytes.data(), sizeof(uint64_t));
      chain.push_back({.hash = hashes.back(), .position = static_cast<uint32_t>(chain.size())});
    }
    result.input_tokens += request.input_tokens;
    result.hit_tokens += tier.Lookup(chain, predictor.Begin(hashes)) * kTraceChunkTokens;
    tier.Store(chain, predictor.Continue(hashes));
  }
  return result;
}

}  // namespace kvloft::bench
