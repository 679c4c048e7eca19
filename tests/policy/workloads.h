// Seeded traffic of several shapes, as chains of hashes, and its hit rate on a simulated tier.
#pragma once

#include <cstdint>
#include <vector>

#include "server/policy/reuse_predictor.h"
#include "server/policy/simulated_tier.h"

namespace kvloft {

using Hashes = std::vector<uint64_t>;
using Requests = std::vector<Hashes>;

// `head`, and then `length` keys that follow from `name`.
Hashes ChainOf(uint64_t name, size_t length, Hashes head = {});
std::vector<SimulatedChunk> ChunksOf(const Hashes& hashes);

// 60 conversations at a time on three system prompts, some quick and some slow. Each turn replaces
// the last `rewritten` chunks of the one before. They take about 1,500 chunks.
Requests Conversations(size_t requests, size_t rewritten = 0);
// Documents of 10 chunks, asked for in a circle.
Requests Loop(size_t documents, size_t requests);
// Documents of 10 chunks, each the likelier the more recently it was asked for: LRU's best case.
Requests Recency(size_t requests);

class Simulation {
 public:
  Simulation(Policy policy, uint64_t chunks) : tier(policy, chunks) {}

  // Returns the chunks that hit.
  size_t Play(const Hashes& request);
  double HitRate(const Requests& requests);

  ReusePredictor predictor;
  SimulatedTier tier;
  uint64_t orphans = 0;  // Chunks that were held behind one that was not.
};

}  // namespace kvloft
