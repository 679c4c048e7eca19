// Learns from the chains that the cache is asked for. It predicts which will be reused, for the
// order of eviction. It remembers what became of each chunk, to explain a miss. And it simulates
// tiers of other sizes, for the hit ratio curves. Any thread may call it, also with a lock held.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "common/mutex.h"
#include "server/cache/model/chain.h"
#include "server/cache/model/engine_blocks.h"
#include "server/cache/model/hit.h"
#include "server/policy/hit_ratio_curve.h"
#include "server/policy/reuse_predictor.h"
#include "server/tiers/tier.h"

namespace kvloft {

class AccessLog;

class AccessTracker {
 public:
  struct Request {
    Access use;
    // What became of each position that no group has reached.
    std::vector<Fate> fates;
    // How many positions from the lookup's start on were left to an engine's own cache.
    uint32_t on_engine = 0;
  };

  AccessTracker(Policy policy, size_t levels);

  // Adds each later lookup and store to `log`. Call it before other threads use the tracker.
  void LogTo(std::shared_ptr<AccessLog> log) { log_ = std::move(log); }

  // A level's curve starts over if its capacity has changed by more than a little.
  void SetCapacity(size_t level, uint64_t capacity_bytes);

  // The capacity of the engines' own caches, which the pool's curve adds to each of its sizes.
  void SetEngineCapacity(uint64_t capacity_bytes);

  // Only for the first lookup of a request. The result is passed to the tiers with Touch.
  Request RecordLookup(const Chain& chain, uint32_t start, const Hit& hit, uint64_t session);
  // Tells how the answer to the chain's request has ended. That is no use of the chain, so there is
  // a result for the tiers only if their policy goes by a forecast.
  std::optional<Access> RecordEnding(const Chain& chain, Ending ending);
  Access RecordStore(const Chain& chain, const EngineBlocks& blocks);
  // `has` tells whether the store brings the chunk that has this index in the chain.
  Access RecordStore(const Chain& chain, uint32_t start, uint32_t end,
                     absl::FunctionRef<bool(size_t)> has);
  void RecordFate(const Chain& chain, uint32_t begin, uint32_t end, Fate fate);
  // Every copy of the chunk was damaged. Only a chunk of the first group is remembered.
  void RecordDamaged(const ChunkInfo& chunk);
  // Somebody has asked for the chunk. Returns whether it was left to an engine's own cache.
  bool RecordWanted(NameTag tenant, const ChunkId& id);
  // These two have one value for each position from `begin` to `end`.
  std::vector<Fate> Fates(const Chain& chain, uint32_t begin, uint32_t end);
  std::vector<LastUse> LastUses(const Chain& chain, uint32_t begin, uint32_t end);
  // What the policy thinks that each position is worth now. The keys need not form a chain.
  std::vector<float> Rank(const Chain& keys);
  // The Access of the request that last used the chain, for anything else that touches it.
  Access Recall(const Chain& chain) const;

  // Level 0 is the pool. Capacities are in bytes.
  std::vector<CurvePoint> Curve(size_t level) const;

 private:
  ReusePredictor& PredictorOf(const Chain& chain) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Access ForCurves(const Access& use) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Policy policy_;
  std::shared_ptr<AccessLog> log_;  // It may be null.
  mutable Mutex mutex_;
  uint64_t largest_tier_pages_ ABSL_GUARDED_BY(mutex_) = 0;  // So far.
  // One for each tenant, so that one tenant's flood neither ages another's chunks nor pushes out
  // its history.
  std::map<NameTag, ReusePredictor> predictors_ ABSL_GUARDED_BY(mutex_);
  Tick latest_ ABSL_GUARDED_BY(mutex_) = 0;  // The curves' time.
  mutable Mutex curves_mutex_;
  std::deque<HitRatioCurve> curves_ ABSL_GUARDED_BY(curves_mutex_);  // By level, in pages.
  std::atomic<uint64_t> engine_pages_ = 0;  // It changes only under the curves' lock.
  std::vector<uint64_t> curve_pages_ ABSL_GUARDED_BY(curves_mutex_);  // What each was made for.
};

}  // namespace kvloft
