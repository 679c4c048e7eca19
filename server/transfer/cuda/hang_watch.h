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
  // A batch usually takes under a millisecond. This limit is also below the vLLM connector's
  // timeout, so that a transfer that waits behind a hung one can still be staged.
  static constexpr absl::Duration kCopyLimit = absl::Seconds(5);
  // A sound driver can hold a call up for many seconds, as when other contexts are being created.
  // We assume that it never does for this long.
  static constexpr absl::Duration kLongLimit = absl::Seconds(60);

  // `what` is the subject of the messages, such as "a load on GPU-1a2b".
  HangWatch(std::string what, absl::Duration limit) : what_(std::move(what)), limit_(limit) {}

  // Each piece of work calls Begin and End. An End counts as progress for all the others.
  void Begin();
  void End() { Advance(1); }
  void Progress() { Advance(0); }

  void Tick(absl::Duration elapsed);
  // Returns an error from the limit without progress until the next progress.
  absl::Status health() const { return HealthBy(limit_); }
  // Does the same for another limit.
  absl::Status HealthBy(absl::Duration limit) const;
  bool IsBusy() const;

 private:
  void Advance(int ended);

  const std::string what_;
  const absl::Duration limit_;
  mutable Mutex mutex_;
  int64_t running_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Duration waited_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvloft
