// The read of one chunk in several parts, which may arrive in any order. It checksums each as soon
// as those before it are there, so little is left to do after the last. Any thread may call it.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "common/mutex.h"
#include "common/thread_pool.h"
#include "server/arena/arena.h"
#include "server/core/running_checksums.h"
#include "server/tiers/tier.h"

namespace kvloft {

class CheckedRead : public std::enable_shared_from_this<CheckedRead> {
 public:
  // `parts` are in the order of the chunk. `done` runs on `checkers`, once all have arrived or
  // failed and the pin is gone.
  CheckedRead(ThreadPool& checkers, Pin pin, std::vector<Bytes> parts, Tier::ReadDone done);

  // Once for each part. It only queues work.
  void Arrived(size_t part, const absl::Status& status);

 private:
  void CheckArrived();
  void Finish(const absl::Status& status);

  ThreadPool& checkers_;
  const std::vector<Bytes> parts_;
  // These belong to the one task that is checking.
  Pin pin_;
  Tier::ReadDone done_;
  RunningChecksums checksum_;

  Mutex mutex_;
  std::vector<bool> arrived_ ABSL_GUARDED_BY(mutex_);
  size_t next_ ABSL_GUARDED_BY(mutex_) = 0;  // The first part that is not checked.
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvloft
