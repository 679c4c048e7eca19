// How far the pool and each tier have come in erasing what is purged or expired. Every change of
// the rules has a number, and an erase pass covers the changes up to the latest one at its start.
// Any thread may call it. A tier that hangs may end its pass after the cache has gone, so the cache
// and the passes share ownership of this.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "common/mutex.h"
#include "server/core/place.h"

namespace kvloft {

class EraseProgress {
 public:
  // Places, each with the version of its ledger.
  using Versions = std::vector<std::pair<PlaceId, uint64_t>>;

  // `sweep_interval` is the time between erase passes for the TTL.
  EraseProgress(size_t levels, absl::Duration sweep_interval)
      : sweep_interval_(sweep_interval), levels_(levels) {}

  // Returns the change's number. `purges` if some ledger has changed with it.
  uint64_t RecordChange(bool purges);
  // Nobody waits for a level whose storage the operator has retired.
  void SetRetired(size_t level, bool retired);

  // Nothing unless an erase pass is due. Otherwise the number of the last change that it covers.
  std::optional<uint64_t> Begin(size_t level, absl::Time now);
  // `erased` has the versions of the ledgers that a successful pass has enforced. Returns true for
  // an error that follows a success, which is worth logging.
  bool End(size_t level, uint64_t change, const absl::Status& status, Versions erased);
  // The `erased` of the passes that have succeeded since the last call.
  Versions TakeErased();

  // Whether the level may still have purged bytes, and whether it is erasing them now.
  bool Pending(size_t level) const;
  bool Purging(size_t level) const;
  // Waits at most `timeout`, and returns whether every level has erased, or failed to, since that
  // change.
  bool Await(uint64_t change, absl::Duration timeout);
  // OK once the level has erased what the change covers, and nothing while it is still trying.
  std::optional<absl::Status> Outcome(size_t level, uint64_t change) const;

 private:
  struct Progress {
    bool running = false;
    bool retired = false;
    uint64_t tried = 0;
    uint64_t done = 0;
    absl::Status error;
    absl::Time began;
  };

  bool AllHaveTried(uint64_t change) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const absl::Duration sweep_interval_;
  mutable Mutex mutex_;
  CondVar ended_;
  std::vector<Progress> levels_ ABSL_GUARDED_BY(mutex_);
  uint64_t latest_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t latest_purge_ ABSL_GUARDED_BY(mutex_) = 0;
  Versions erased_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvloft
