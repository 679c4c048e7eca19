// Verifies a chunk that is read in several parts, which may arrive in any order. Each part is
// checksummed as soon as those before it have arrived, so little is left to do after the last. Any
// thread may call it.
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
  // `parts` are in the order of the chunk's bytes. `done` runs on `checksum_pool`, after every part
  // has arrived or failed and the pin has been released.
  CheckedRead(ThreadPool& checksum_pool, Pin pin, std::vector<Bytes> parts, Tier::ReadDone done);

  // The device calls this once for each part. It only queues work.
  void Arrived(size_t part, const absl::Status& status);

 private:
  void CheckArrived();
  void Finish(const absl::Status& status);

  ThreadPool& checksum_pool_;
  const std::vector<Bytes> parts_;
  // Only one task checksums at a time, and it alone uses these.
  Pin pin_;
  Tier::ReadDone done_;
  RunningChecksums checksum_;

  Mutex mutex_;
  std::vector<bool> arrived_ ABSL_GUARDED_BY(mutex_);
  size_t next_ ABSL_GUARDED_BY(mutex_) = 0;  // The first part that is not checked.
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvloft
