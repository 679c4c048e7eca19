#include "server/cache/events/change_log.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace kvloft {

void ChangeLog::Append(const ChunkChange& change) {
  if (readers_ == 0) return;
  MutexLock lock(mutex_);
  if (!ring_.empty()) ring_[end_++ % kCapacity] = change;
}

uint64_t ChangeLog::Join() {
  MutexLock membership(membership_);
  std::vector<ChunkChange> ring(readers_ == 0 ? kCapacity : 0);
  MutexLock lock(mutex_);
  if (readers_++ == 0) ring_.swap(ring);
  return end_;
}

void ChangeLog::Leave() {
  MutexLock membership(membership_);
  std::vector<ChunkChange> freed_after_the_lock;
  MutexLock lock(mutex_);
  if (--readers_ == 0) ring_.swap(freed_after_the_lock);
}

absl::StatusOr<bool> ChangeLog::Read(uint64_t& next, uint64_t limit,
                                     std::vector<ChunkChange>& changes) const {
  changes.reserve(changes.size() + limit);
  MutexLock lock(mutex_);
  if (end_ - next > kCapacity) {
    return absl::DataLossError(
        absl::StrCat("the reader fell more than ", kCapacity,
                     " changes behind; forget what the watch has told, and watch again"));
  }
  for (const uint64_t end = std::min(end_, next + limit); next < end; ++next) {
    changes.push_back(ring_[next % kCapacity]);
  }
  return next == end_;
}

}  // namespace kvloft
