// The hit rate that one tier would have at other sizes, from a scaled-down simulation of each on a
// sample of the keys. Its memory does not grow with the tier. Not thread-safe.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <vector>

#include "absl/types/span.h"
#include "server/policy/simulated_tier.h"

namespace kvloft {

struct CurvePoint {
  double scale = 0;  // Of the tier's real capacity.
  uint64_t capacity = 0;
  double hit_rate = 0;
};

// One position of a chain. Sizes are in the unit of the capacity.
struct CurveChunk {
  uint64_t hash = 0;
  uint32_t size = 0;
  // Whether a tier without bounds would be thought to hold it. A wrong guess only adds noise.
  bool stored_before = false;
};

struct CurveChain {
  absl::Span<const CurveChunk> chunks;
  uint32_t full_size = 1;  // The most that a position of such a chain takes.
  const Access& use;
};

class HitRatioCurve {
 public:
  static constexpr std::array kScales = {0.5, 1.0, 2.0, 4.0, 8.0};

  HitRatioCurve(Policy policy, uint64_t capacity);

  // Counts the positions from `start` on, each as `tokens`. The real cache hit those before
  // `hit_end`, so no store will bring them, although one would if it had missed them.
  void Lookup(const CurveChain& chain, uint32_t start, uint32_t hit_end, uint32_t tokens);
  void Store(const CurveChain& chain);

  std::vector<CurvePoint> Points() const;

 private:
  struct Model {
    Model(Policy policy, double scale, uint64_t capacity)
        : scale(scale), capacity(capacity), tier(policy, capacity) {}

    // Fills `sample`, and returns how many chunks each stands for. `positions` holds all that it
    // may take, and is left with those that it took: a larger model takes no others.
    double Sample(const CurveChain& chain, std::vector<uint32_t>& positions);

    const double scale;
    const uint64_t capacity;
    SimulatedTier tier;
    std::vector<SimulatedChunk> sample;
    double hit_tokens = 0;
  };

  std::deque<Model> models_;  // The smallest first.
  double lookup_tokens_ = 0;
  uint64_t lookups_ = 0;
};

}  // namespace kvloft
