// Estimates the hit rate that one tier would have at other sizes, by miniature simulation: each
// size has a scaled-down cache that runs the real policy on a sample of the keys. Keys are sampled
// by their hash, as in SHARDS. The memory does not grow with the tier. Not thread-safe.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <vector>

#include "absl/types/span.h"
#include "server/policy/simulated_tier.h"

namespace kvloft {

struct CurvePoint {
  // The capacity as a multiple of the tier's real one.
  double scale = 0;
  uint64_t capacity = 0;
  double hit_rate = 0;
};

// One position of a chain. Sizes are in the unit of the capacity.
struct CurveChunk {
  uint64_t hash = 0;
  uint32_t size = 0;
  // Whether an unbounded tier would probably hold the chunk. A wrong guess only adds noise.
  bool stored_before = false;
};

struct CurveChain {
  absl::Span<const CurveChunk> chunks;
  // The largest size that one position of this chain can have.
  uint32_t full_size = 1;
  const Access& use;
};

class HitRatioCurve {
 public:
  static constexpr std::array kScales = {0.5, 1.0, 2.0, 4.0, 8.0};

  HitRatioCurve(Policy policy, uint64_t capacity);

  // Simulates a lookup of the positions from `start` on, each of which counts as `tokens`. The real
  // cache hit those before `hit_end`, so the engine will not store them. A simulation that missed
  // them therefore stores them here.
  void Lookup(const CurveChain& chain, uint32_t start, uint32_t hit_end, uint32_t tokens);
  void Store(const CurveChain& chain);
  // Counts tokens that an engine's own cache has supplied, which are hits at every size.
  void AddEngineHits(double tokens);
  // Adds this to every size, for a tier that keeps no copies of what the engines hold.
  void SetEngineCapacity(uint64_t capacity);

  std::vector<CurvePoint> Points() const;

 private:
  struct MiniCache {
    MiniCache(Policy policy, double scale, uint64_t capacity)
        : scale(scale), capacity(capacity), tier(policy, capacity) {}

    // Fills `sample`, and returns how many chunks each sampled one stands for. It samples from
    // `positions`, and leaves only the sampled ones there: a larger simulation's sample is a subset
    // of a smaller one's.
    double Sample(const CurveChain& chain, std::vector<uint32_t>& positions);

    const double scale;
    const uint64_t capacity;
    uint64_t engine_capacity = 0;
    SimulatedTier tier;
    std::vector<SimulatedChunk> sample;
    double hit_tokens = 0;
  };

  // They are in order of rising capacity.
  std::deque<MiniCache> caches_;
  double lookup_tokens_ = 0;
  uint64_t lookups_ = 0;
};

}  // namespace kvloft
