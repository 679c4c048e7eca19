// The work that readers of the pool leave for the Patrol. Any thread may call it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/types/span.h"
#include "common/mutex.h"
#include "server/core/chunk.h"

namespace kvloft {

class PatrolQueue {
 public:
  // Each of the two lists drops what comes beyond this.
  static constexpr size_t kMaxChunks = 1024;

  // The chunks were delivered without a check of their bytes.
  void AddUnchecked(absl::Span<const ChunkId> ids) {
    MutexLock lock(mutex_);
    for (const ChunkId& id : ids) {
      if (unchecked_.size() == kMaxChunks) return;
      if (waiting_.insert(id).second) unchecked_.push_back(id);
    }
  }

  std::optional<ChunkId> TakeUnchecked() {
    MutexLock lock(mutex_);
    if (unchecked_.empty()) return std::nullopt;
    const ChunkId id = unchecked_.front();
    unchecked_.pop_front();
    waiting_.erase(id);
    return id;
  }

  struct Dropped {
    uint64_t count = 0;
    std::vector<ChunkInfo> chunks;
  };

  void AddDropped(const ChunkInfo& chunk) {
    MutexLock lock(mutex_);
    if (++dropped_.count <= kMaxChunks) dropped_.chunks.push_back(chunk);
  }

  Dropped TakeDropped() {
    MutexLock lock(mutex_);
    return std::exchange(dropped_, {});
  }

 private:
  Mutex mutex_;
  std::deque<ChunkId> unchecked_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_set<ChunkId> waiting_ ABSL_GUARDED_BY(mutex_);  // The same ids.
  Dropped dropped_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvloft
