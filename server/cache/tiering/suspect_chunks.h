// Chunks that a failed load did not get to read, because they lay behind a damaged one. Damage
// seldom stops at one chunk, so the next store replaces them where it would normally skip them.
// Until then they are served if they pass their checksums. Any thread may call it.
#pragma once

#include <atomic>

#include "absl/container/flat_hash_set.h"
#include "common/mutex.h"
#include "server/core/chunk.h"

namespace kvloft {

class SuspectChunks {
 public:
  void Add(const ChunkId& id) {
    MutexLock lock(mutex_);
    if (ids_.size() == kMaxIds) ids_.clear();
    ids_.insert(id);
    any_ = true;
  }

  // Whether the chunk was a suspect. It is none afterwards.
  bool Take(const ChunkId& id) {
    if (!any_) return false;
    MutexLock lock(mutex_);
    const bool found = ids_.erase(id) > 0;
    any_ = !ids_.empty();
    return found;
  }

 private:
  static constexpr size_t kMaxIds = size_t{1} << 18;

  std::atomic<bool> any_ = false;
  Mutex mutex_;
  absl::flat_hash_set<ChunkId> ids_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvloft
