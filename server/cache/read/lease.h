// A lease pins a hit from its lookup until it has been loaded, and counts each position as a hit or
// a miss once its loads have ended. A model on several GPUs has one reader for each rank. Any
// thread may call it.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "common/mutex.h"
#include "server/cache/feedback/hit_accounting.h"
#include "server/cache/feedback/read_cost_model.h"
#include "server/cache/model/chain.h"
#include "server/cache/model/hit.h"
#include "server/cache/model/requests.h"
#include "server/cache/retention/retention.h"
#include "server/cache/tiering/promoter.h"

namespace kvloft {

class Lease {
 public:
  // Without `counts_misses` the lookup has counted nothing. A position then counts as looked up
  // when a load has decided it, and one that no load asks for is never counted.
  Lease(const Retention& retention, ReadCostModel& read_costs, HitAccounting& accounting,
        std::shared_ptr<const Chain> chain, std::shared_ptr<Hit> hit, const LookupParams& params);
  // Counts what was never loaded as missed.
  ~Lease();

  const Chain& chain() const { return *chain_; }
  uint32_t start() const { return start_; }
  uint32_t end() const { return hit_->end; }
  // Callers may read only their index and level, since their pins change under the lock.
  absl::Span<const FoundChunk> chunks() const { return hit_->chunks; }
  bool streams() const { return hit_->streams; }

  bool purged() const { return retention_.Purged(chain_->stamp()); }
  // Whether the chunks at this position are still pinned.
  bool IsPinned(uint32_t position);
  // Another pin on one of `chunks()`, if the lease still pins it in the pool.
  Pin SharePin(const FoundChunk& chunk);
  // Whether the access of its lookup has been recorded. See LookupPath.
  bool access_recorded() const { return access_recorded_; }
  void MarkAccessRecorded() { access_recorded_ = true; }
  // Has the read-ahead, which may be null, cancelled when the lease ends.
  void Own(std::shared_ptr<ReadAhead> read_ahead);
  void CancelReadAhead();
  // Stops this lease from counting its unloaded tokens, because another of the same request will.
  void Supersede();

  // One reader has asked for the positions from `start` to `end` and got those before
  // `arrived_end`. Once all readers have asked for a position, it counts as a hit or a miss and its
  // chunks may be evicted. True when that is so of every position.
  bool Settle(uint32_t start, uint32_t arrived_end, uint32_t end, Miss failure);

 private:
  struct Position {
    Level level = kPoolLevel;  // The slowest that one of its chunks was found in.
    uint32_t readers_left = 0;
    std::optional<Miss> failure;
  };

  void ListPositions() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Count(uint32_t at) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Retention& retention_;
  HitAccounting& accounting_;
  const std::shared_ptr<const Chain> chain_;
  const uint32_t start_;
  const std::shared_ptr<Hit> hit_;  // The pins of its chunks change under the lock.
  const uint32_t readers_;
  const bool counts_misses_;
  const uint32_t last_chunk_tokens_;
  const ReadCostModel::ExpectedReads expected_reads_;
  std::atomic<bool> access_recorded_ = false;

  Mutex mutex_{LockRank::kLease};
  std::shared_ptr<ReadAhead> read_ahead_ ABSL_GUARDED_BY(mutex_);
  std::vector<Position> positions_ ABSL_GUARDED_BY(mutex_);  // Empty until the first load ends.
  uint32_t unsettled_ ABSL_GUARDED_BY(mutex_);
  bool superseded_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace kvloft
