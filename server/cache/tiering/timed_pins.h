// Pins with a deadline: a store with `keep_seconds` protects its chunks from eviction for that
// long. It also carries out the pins of NamedPins, which keeps their deadlines itself. Any thread
// may call it, also with a lock held.
//
// A chunk is pinned in every tier that has it, up to its tenant's budget in that tier. Each pin is
// released and taken again every few seconds, so none outlives a chunk that is purged, expired or
// damaged.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "common/clock.h"
#include "common/fair_limiter.h"
#include "common/mutex.h"
#include "server/cache/model/chain.h"
#include "server/cache/model/engine_blocks.h"
#include "server/cache/retention/retention.h"
#include "server/cache/stack/tier_stack.h"

namespace kvloft {

class TimedPins {
 public:
  static constexpr absl::Duration kLongestPin = absl::Hours(1);

  TimedPins(const TierStack& tiers, const Retention& retention, const Clock& clock);

  // Pins the chain's chunks, head first: those that are cached now, and those of `blocks` as they
  // arrive.
  void Add(const Chain& chain, const EngineBlocks& blocks, absl::Duration time);
  // Pins the chain's chunks, head first, now or as they arrive, until RemoveNamed. Of a group with
  // a window it takes only those that are cached now, and those that a hit near the end needs.
  void AddNamed(const Chain& chain);
  // Returns whether a store's `keep_seconds` still protects the chunk.
  bool RemoveNamed(const ChunkId& id);
  // A tier has gained the chunk.
  void Arrived(Level level, const ChunkId& id);
  // Whether the chunk is to be pinned, and its tenant's budget in that tier has `size_bytes` left.
  bool WouldPin(Level level, const ChunkId& id, uint64_t size_bytes) const;

  void SetCapacity(Level level, uint64_t capacity_bytes);
  void Tick();
  uint64_t PinnedBytes(Level level) const;
  // Whether the pool or any tier has the chunk.
  bool IsCached(const ChunkId& id) const;

 private:
  struct PinnedCopy {
    Pin pin;
    std::unique_ptr<TierPin> tier_pin;
    FairLimiter::Permit budget;
  };
  struct PinRequest {
    absl::Time until;
    Origin stamp;  // Of the latest store that asked.
    uint32_t size_bytes = 0;
    std::string tenant;
    FairLimiter::Permit permit;
    std::vector<PinnedCopy> copies;  // By level.
    bool named = false;              // It then lasts beyond `until`.
  };
  struct PinBudget {
    explicit PinBudget(const TierState& tier);

    uint64_t limit_bytes = 0;
    const bool pins_whole_packs;  // See TierTraits.
    FairLimiter limiter;
    uint64_t pinned_bytes = 0;
  };

  uint64_t Charge(Level level, const PinRequest& request, uint64_t size_bytes) const;
  bool Live(const Origin& stamp) const;
  bool InForce(const PinRequest& request) const;
  PinRequest* RequestFor(const ChunkInfo& chunk, const std::string& tenant)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Take(Level level, const ChunkId& id, PinRequest& request)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Release(Level level, PinRequest& request) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const TierStack& tiers_;
  const Retention& retention_;
  const Clock& clock_;
  FairLimiter limiter_;

  mutable Mutex mutex_{LockRank::kTimedPins};
  std::deque<PinBudget> budgets_ ABSL_GUARDED_BY(mutex_);  // By level.
  absl::flat_hash_map<ChunkId, PinRequest> requests_ ABSL_GUARDED_BY(mutex_);
  std::deque<ChunkId> renewals_ ABSL_GUARDED_BY(mutex_);  // In the order of renewal.
  std::atomic<bool> any_ = false;
};

}  // namespace kvloft
