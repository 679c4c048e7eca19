// Writes the pool's chunks to one secondary tier in the background, head first. Any thread may
// call it.
//
// The backlog is a list of names and pins nothing, so a slow tier loses what the pool evicts in the
// meantime, which is tails first, and delays nobody.
#pragma once

#include <deque>
#include <memory>

#include "absl/container/flat_hash_set.h"
#include "common/mutex.h"
#include "server/cache/model/namespaces.h"
#include "server/cache/tiering/hierarchy.h"

namespace kvloft {

class Cascade {
 public:
  Cascade(Hierarchy& hierarchy, Level level);

  // Queues the chain's sealed chunks that the pool has and the tier lacks, if it admits them. The
  // ticket is kept until each is written or dropped. For `request`, see Access.
  void Add(std::shared_ptr<const Chain> chain, uint32_t request, InflightGuard ticket);

  // A backlog larger than the pool first loses the chunks that the pool has evicted.
  uint64_t MeasureBacklogBytes();
  CountByReason dropped_chunks() const { return dropped_.Read(); }

 private:
  struct Job;
  // The tier's own, as of the last store: one without a size follows the room that it finds.
  struct Limits {
    uint64_t capacity_bytes = 0;
    uint64_t window_bytes = 0;
    uint64_t window_chunks = 0;
  };

  void Admit(Job& job);
  bool TakesWrite() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Pump() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool Begin(Job& job) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Write(const std::shared_ptr<Job>& job, const ChunkInfo& chunk)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Written(Job& job, const ChunkInfo& chunk, absl::StatusOr<std::unique_ptr<TierPin>> hold);
  void EndIfDone(Job& job) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void DropEvicted() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Unqueue(const ChunkInfo& chunk) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Hierarchy& hierarchy_;
  const Level level_;
  Tier& tier_;
  TierGuard& guard_;
  TierCounters& counters_;
  ReasonCounts<CascadeDrop> dropped_;

  mutable Mutex mutex_;
  Limits limits_ ABSL_GUARDED_BY(mutex_);
  std::deque<std::shared_ptr<Job>> jobs_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_set<ChunkId> queued_ ABSL_GUARDED_BY(mutex_);  // With those being written.
  uint64_t queued_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t chained_ids_ ABSL_GUARDED_BY(mutex_) = 0;  // In the chains of all jobs.
  uint64_t begun_chain_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t writing_chunks_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t writing_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace kvloft
