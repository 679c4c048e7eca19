#include "server/cache/retention/erase_progress.h"

#include <algorithm>

namespace kvloft {
namespace {

constexpr absl::Duration kEraseRetryInterval = absl::Seconds(5);

}  // namespace

uint64_t EraseProgress::RecordChange(bool purges) {
  MutexLock lock(mutex_);
  ++latest_;
  if (purges) latest_purge_ = latest_;
  return latest_;
}

void EraseProgress::SetRetired(size_t level, bool retired) {
  MutexLock lock(mutex_);
  levels_[level].retired = retired;
}

std::optional<uint64_t> EraseProgress::Begin(size_t level, absl::Time now) {
  MutexLock lock(mutex_);
  Progress& progress = levels_[level];
  const absl::Duration interval = progress.error.ok() ? sweep_interval_ : kEraseRetryInterval;
  if (progress.running || (progress.tried == latest_ && now - progress.began < interval)) {
    return std::nullopt;
  }
  progress.running = true;
  progress.began = now;
  return latest_;
}

bool EraseProgress::End(size_t level, uint64_t change, const absl::Status& status,
                        Versions erased) {
  MutexLock lock(mutex_);
  Progress& progress = levels_[level];
  progress.running = false;
  progress.tried = change;
  if (status.ok()) {
    progress.done = change;
    erased_.insert(erased_.end(), erased.begin(), erased.end());
  }
  const bool was_ok = std::exchange(progress.error, status).ok();
  ended_.SignalAll();
  return was_ok && !status.ok() && !absl::IsCancelled(status);
}

EraseProgress::Versions EraseProgress::TakeErased() {
  MutexLock lock(mutex_);
  return std::exchange(erased_, {});
}

bool EraseProgress::Pending(size_t level) const {
  MutexLock lock(mutex_);
  return !levels_[level].retired && levels_[level].done < latest_purge_;
}

bool EraseProgress::Purging(size_t level) const {
  MutexLock lock(mutex_);
  return levels_[level].running && levels_[level].done < latest_purge_;
}

bool EraseProgress::Await(uint64_t change, absl::Duration timeout) {
  MutexLock lock(mutex_);
  if (!AllHaveTried(change) && timeout > absl::ZeroDuration()) ended_.WaitFor(mutex_, timeout);
  return AllHaveTried(change);
}

std::optional<absl::Status> EraseProgress::Outcome(size_t level, uint64_t change) const {
  MutexLock lock(mutex_);
  const Progress& progress = levels_[level];
  if (progress.retired || progress.done >= change) return absl::OkStatus();
  return progress.tried >= change ? std::optional(progress.error) : std::nullopt;
}

bool EraseProgress::AllHaveTried(uint64_t change) const {
  return std::ranges::all_of(levels_, [change](const Progress& progress) {
    return progress.retired || progress.tried >= change;
  });
}

}  // namespace kvloft
