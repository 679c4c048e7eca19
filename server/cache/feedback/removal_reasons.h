// Remembers which chunks were recently purged or expired, so that a miss can give that reason. It
// forgets the oldest. Any thread may call it, also with a tier's lock held.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>

#include "common/mutex.h"
#include "server/cache/model/reasons.h"
#include "server/core/chunk.h"
#include "server/core/observer.h"
#include "server/policy/ghost_table.h"

namespace kvloft {

class RemovalReasons {
 public:
  void Record(const ChunkId& id, Change change) {
    const bool is_reason =
        change == Change::kPurged || change == Change::kExpired || change == Change::kWithheld;
    if (!is_reason && !any_) return;
    const uint64_t hash = StableHash(id);
    MutexLock lock(mutex_);
    const uint32_t known = history_.Get(hash);
    // A withheld chunk is still there, so whatever happens to it next replaces that reason.
    if (is_reason || (known != 0 && change == Change::kStored) ||
        known == ValueOf(Change::kWithheld)) {
      history_.Set(hash, ValueOf(change));
    }
    any_ = true;
  }

  // Nothing if the chunk did not end that way, or has been stored since.
  std::optional<Miss> Of(const ChunkId& id) const {
    if (!any_) return std::nullopt;
    MutexLock lock(mutex_);
    const uint32_t value = history_.Get(StableHash(id));
    if (value == ValueOf(Change::kPurged)) return Miss::kPurged;
    if (value == ValueOf(Change::kExpired) || value == ValueOf(Change::kWithheld))
      return Miss::kExpired;
    return std::nullopt;
  }

 private:
  static uint32_t ValueOf(Change change) { return static_cast<uint32_t>(change) + 1; }

  std::atomic<bool> any_ = false;
  mutable Mutex mutex_;
  GhostTable history_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvloft
