// Notices work in the CUDA driver that makes no progress. Any thread may call it.
//
// It counts the time that Tick is given and reads no clock, so a machine or a process that was
// frozen as a whole does not look like a hang when it continues.
#pragma once

#include <cstdint>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "common/mutex.h"

namespace kvloft {

class HangWatch {
 public:
  // A batch usually takes under a millisecond. The limit is also below the vLLM connector's
  // timeout, so that a transfer that waits behind a hung one can still be staged.
  static constexpr absl::Duration kLimit = absl::Seconds(5);

  // `what` is the subject of the messages, such as "a load on GPU-1a2b".
  explicit HangWatch(std::string what) : what_(std::move(what)) {}

  // Each piece of work calls Begin and End. An End counts as progress for all the others.
  void Begin();
  void End() { Advance(1); }
  void Progress() { Advance(0); }

  void Tick(absl::Duration elapsed);
  // Returns an error from kLimit without progress until the next progress.
  absl::Status health() const;
  // Blocks until no work is running, and returns false at once if some hangs.
  bool WaitUntilIdle() const;

 private:
  void Advance(int ended);

  const std::string what_;
  mutable Mutex mutex_;
  int64_t running_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Duration waited_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvloft
