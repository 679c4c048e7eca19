// The latest changes of every tier, in order, for readers that each go at their own pace. Any
// thread may call it.
//
// It is a ring that overwrites, so no writer waits for a reader, and a change costs the same
// however many there are. Without readers it has no memory, and a change costs one atomic load.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "common/mutex.h"
#include "server/core/observer.h"

namespace kvloft {

struct ChunkChange {
  ChunkId id;
  uint32_t level = 0;
  Change change = Change::kStored;
};

class ChangeLog {
 public:
  // Twice the keys of a call: a store into a full pool evicts a chunk for each one that it adds.
  static constexpr uint64_t kCapacity = 262144;

  void Append(const ChunkChange& change);

  // Adds a reader, and returns the number of the next change. Each needs a Leave.
  uint64_t Join();
  void Leave();
  // Appends up to `limit` changes from number `next` on to `changes`, and advances `next`. Returns
  // whether that was all there is. DataLoss if they have been overwritten.
  absl::StatusOr<bool> Read(uint64_t& next, uint64_t limit,
                            std::vector<ChunkChange>& changes) const;

 private:
  // Changed under `membership_`, which keeps the ring's allocation out of the writers' lock.
  std::atomic<int> readers_ = 0;
  Mutex membership_{LockRank::kQueue};
  mutable Mutex mutex_;
  std::vector<ChunkChange> ring_ ABSL_GUARDED_BY(mutex_);
  uint64_t end_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace kvloft
