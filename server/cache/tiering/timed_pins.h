// Keeps chunks from eviction for as long as their stores have asked, within bounds. Any thread may
// call it, under a lock too.
//
// A chunk is held in every tier that has it, while its tenant's share of that tier lasts. Holds are
// taken afresh every few seconds, so none outlives a chunk that is purged, expired or damaged.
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
#include "server/tiers/pool/pool.h"
#include "server/tiers/tier.h"

namespace kvloft {

class Chain;
class EngineBlocks;
class Retention;

// Levels are those of the Hierarchy.
class TimedPins {
 public:
  TimedPins(Pool& pool, const std::vector<Tier*>& tiers, const Retention& retention,
            const Clock& clock);

  // Of the chain's chunks that are held or that the blocks bring, head first.
  void Add(const Chain& chain, const EngineBlocks& blocks, absl::Duration time);
  // A tier has gained the chunk.
  void Arrived(uint32_t level, const ChunkId& id);
  // Whether the chunk, and so many bytes with it, would be kept in that tier.
  bool WouldKeep(uint32_t level, const ChunkId& id, uint64_t size_bytes) const;

  void SetCapacity(uint32_t level, uint64_t capacity_bytes);
  void Tick();
  uint64_t KeptBytes(uint32_t level) const;

 private:
  struct Copy {
    Pin pin;
    std::unique_ptr<TierPin> hold;
    FairLimiter::Permit room;
  };
  struct PinRequest {
    absl::Time until;
    Origin stamp;  // Of the latest store that asked.
    uint32_t size_bytes = 0;
    std::string tenant;
    FairLimiter::Permit place;
    std::vector<Copy> copies;  // By level.
  };
  struct Room {
    explicit Room(const TierState& tier);

    uint64_t limit_bytes = 0;
    const bool holds_packs;  // Whole, for one chunk of theirs.
    FairLimiter shares;
    uint64_t kept_bytes = 0;
  };

  uint64_t Charge(uint32_t level, const PinRequest& wish, uint64_t size_bytes) const;
  bool Live(const Origin& stamp) const;
  bool Held(const ChunkId& id) const;
  PinRequest* WishFor(const ChunkInfo& chunk, const std::string& tenant)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Take(uint32_t level, const ChunkId& id, PinRequest& wish)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void LetGo(uint32_t level, PinRequest& wish) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Pool& pool_;
  const std::vector<Tier*> tiers_;
  const Retention& retention_;
  const Clock& clock_;
  FairLimiter places_;

  mutable Mutex mutex_;
  std::deque<Room> rooms_ ABSL_GUARDED_BY(mutex_);  // By level.
  absl::flat_hash_map<ChunkId, PinRequest> wishes_ ABSL_GUARDED_BY(mutex_);
  std::deque<ChunkId> turns_ ABSL_GUARDED_BY(mutex_);  // Each wish, in the order of their renewal.
  std::atomic<bool> any_ = false;
};

}  // namespace kvloft
