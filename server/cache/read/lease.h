// A hit that is kept from eviction until it has been loaded, and counted as its loads turn out. Any
// thread may call it.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "common/mutex.h"
#include "server/cache/read/prefix_match.h"
#include "server/cache/requests.h"
#include "server/cache/tiering/promoter.h"

namespace kvloft {

class Lease {
 public:
  // Without `counts_misses` the lookup has counted nothing. A position then counts as looked up
  // when a load has decided it, and one that no load asks for is never counted.
  Lease(Hierarchy& hierarchy, std::shared_ptr<const Chain> chain, std::shared_ptr<Hit> hit,
        const LookupParams& params);
  // Counts what was never loaded as missed.
  ~Lease();

  const Chain& chain() const { return *chain_; }
  uint32_t start() const { return start_; }
  uint32_t end() const { return hit_->end; }
  // Read only their index and level.
  absl::Span<const FoundChunk> chunks() const { return hit_->chunks; }
  bool streams() const { return hit_->streams; }

  bool purged() const { return hierarchy_.retention.Purged(chain_->stamp()); }
  // Whether the chunks at this position are still kept from eviction.
  bool IsPinned(uint32_t position);
  // Whether its lookup has had all of its effects. See LookupPath.
  bool learned() const { return learned_; }
  void NoteLearned() { learned_ = true; }
  // The read-ahead, which may be null, then ends with the lease at the latest.
  void Own(std::shared_ptr<ReadAhead> read_ahead);
  void CancelReadAhead();
  // Another lease of the same request accounts for the tokens that this one leaves unloaded.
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

  Hierarchy& hierarchy_;
  const std::shared_ptr<const Chain> chain_;
  const uint32_t start_;
  const std::shared_ptr<Hit> hit_;  // The pins and holds of its chunks change under the lock.
  const uint32_t readers_;
  const bool counts_misses_;
  const uint32_t last_chunk_tokens_;
  const std::shared_ptr<const void> expected_reads_;
  std::atomic<bool> learned_ = false;

  Mutex mutex_;
  std::shared_ptr<ReadAhead> read_ahead_ ABSL_GUARDED_BY(mutex_);
  std::vector<Position> positions_ ABSL_GUARDED_BY(mutex_);  // Empty until the first load ends.
  uint32_t unsettled_ ABSL_GUARDED_BY(mutex_);
  bool superseded_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace kvloft
