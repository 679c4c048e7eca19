#include "server/transfer/cuda/hang_watch.h"

#include "absl/strings/str_cat.h"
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
    if (std::exchange(waited_, absl::ZeroDuration()) < limit_) return;
  }
  LogInfo(what_, " no longer hangs");
}

void HangWatch::Tick(absl::Duration elapsed) {
  {
    MutexLock lock(mutex_);
    if (running_ == 0) return;
    const bool already_logged = waited_ >= limit_;
    waited_ += elapsed;
    if (already_logged) return;
  }
  if (const absl::Status status = health(); !status.ok()) LogError(status.message());
}

bool HangWatch::IsBusy() const {
  MutexLock lock(mutex_);
  return running_ > 0;
}

absl::Status HangWatch::HealthBy(absl::Duration limit) const {
  MutexLock lock(mutex_);
  if (waited_ < limit) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat(what_,
                   " hangs in the CUDA driver; restart kvloft, which keeps its cache, and if "
                   "that recurs set gpu-copy to 2d, which makes no batch call"));
}

}  // namespace kvloft
