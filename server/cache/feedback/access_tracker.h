// What the cache learns from the chains that it is asked for: which will come back, why a chunk is
// absent, and what tiers of other sizes would hit. Any thread may call it, under a lock too.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <vector>

#include "common/mutex.h"
#include "server/policy/hit_ratio_curve.h"
#include "server/policy/reuse_predictor.h"
#include "server/tiers/tier.h"

namespace kvloft {

class Chain;
class EngineBlocks;
struct Hit;

class AccessTracker {
 public:
  struct Request {
    Access use;
    // Of each position that no group has reached.
    std::vector<Fate> fates;
  };

  AccessTracker(Policy policy, size_t levels);

  // A level's curve begins anew if its capacity has changed by more than a little.
  void SetCapacity(size_t level, uint64_t capacity_bytes);

  // The first lookup of a request.
  Request NoteLookup(const Chain& chain, uint32_t start, const Hit& hit);
  Access NoteStore(const Chain& chain, const EngineBlocks& blocks);
  void NoteFate(const Chain& chain, uint32_t begin, uint32_t end, Fate fate);
  // No copy is left. It remembers that only of a chunk of the first group.
  void NoteDamaged(const ChunkInfo& chunk);
  // For whatever else touches the chain.
  Access Recall(const Chain& chain) const;

  // Level 0 is the pool. Capacities are in bytes.
  std::vector<CurvePoint> Curve(size_t level) const;

 private:
  ReusePredictor& PredictorOf(const Chain& chain) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Access ForCurves(const Access& use) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Policy policy_;
  mutable Mutex mutex_;
  uint64_t largest_tier_pages_ ABSL_GUARDED_BY(mutex_) = 0;  // So far.
  // One for each tenant, so that a flood neither ages another's chunks nor ousts its history.
  std::map<NameTag, ReusePredictor> predictors_ ABSL_GUARDED_BY(mutex_);
  Tick latest_ ABSL_GUARDED_BY(mutex_) = 0;  // The curves' time.
  mutable Mutex curves_mutex_;
  std::deque<HitRatioCurve> curves_ ABSL_GUARDED_BY(curves_mutex_);   // By level, in pages.
  std::vector<uint64_t> curve_pages_ ABSL_GUARDED_BY(curves_mutex_);  // What each was made for.
};

}  // namespace kvloft
