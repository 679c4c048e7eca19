#include "server/transfer/cuda/hang_watch.h"

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/log.h"

namespace kvloft {

void HangWatch::Begin() {
  MutexLock lock(mutex_);
  ++running_;
}

void HangWatch::Advance(int ended) {
  {
    MutexLock lock(mutex_);
    running_ -= ended;
    if (std::exchange(waited_, absl::ZeroDuration()) < kLimit) return;
  }
  LogInfo(what_, " no longer hangs");
}

void HangWatch::Tick(absl::Duration elapsed) {
  {
    MutexLock lock(mutex_);
    if (running_ == 0 || waited_ >= kLimit) return;
    waited_ += elapsed;
  }
  if (const absl::Status status = health(); !status.ok()) LogError(status.message());
}

bool HangWatch::WaitUntilIdle() const {
  for (;; absl::SleepFor(absl::Milliseconds(1))) {
    MutexLock lock(mutex_);
    if (running_ == 0 || waited_ >= kLimit) return running_ == 0;
  }
}

absl::Status HangWatch::health() const {
  MutexLock lock(mutex_);
  if (waited_ < kLimit) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat(what_,
                   " hangs in the CUDA driver; restart kvloft, which keeps its cache, and if "
                   "that recurs set gpu-copy to 2d, which makes no batch call"));
}

}  // namespace kvloft
