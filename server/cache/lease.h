// A hit that is kept from eviction until it has been loaded, and counted as its loads turn out. Any
// thread may call it.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "common/mutex.h"
#include "server/cache/hit.h"
#include "server/cache/promoter.h"

namespace kvloft {

// Each count goes to the namespace and to the daemon's total.
void CountLookup(Hierarchy& hierarchy, const Namespace& space, uint64_t chunks);
void CountMiss(Hierarchy& hierarchy, const Namespace& space, Miss reason, uint64_t chunks);

class Lease {
 public:
  Lease(Hierarchy& hierarchy, Chain chain, uint32_t start, Hit hit, uint32_t readers,
        std::shared_ptr<ReadAhead> read_ahead);
  // Counts what was never loaded as missed.
  ~Lease();

  const Chain& chain() const { return chain_; }
  uint32_t start() const { return start_; }
  uint32_t end() const { return end_; }
  // Read only their index and level.
  absl::Span<const FoundChunk> chunks() const { return chunks_; }

  bool purged() const { return hierarchy_.retention.Purged(chain_.stamp()); }
  // Whether the chunks at this position are still kept from eviction.
  bool Keeps(uint32_t position);
  void CancelReadAhead() const;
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

  Hierarchy& hierarchy_;
  const Chain chain_;
  const uint32_t start_;
  const uint32_t end_;
  const std::shared_ptr<ReadAhead> read_ahead_;
  const std::shared_ptr<const void> expected_reads_;
  std::vector<FoundChunk> chunks_;  // Their pins and holds change under the lock.

  Mutex mutex_;
  std::vector<Position> positions_ ABSL_GUARDED_BY(mutex_);
  uint32_t unsettled_ ABSL_GUARDED_BY(mutex_);
  bool superseded_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace kvloft
