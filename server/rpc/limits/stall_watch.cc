#include "server/rpc/limits/stall_watch.h"

#include <pthread.h>

namespace kvloft {

StallWatch::StallWatch() : thread_([this] { Watch(); }) {
  pthread_setname_np(thread_.native_handle(), "kvloft-stalls");
}

StallWatch::~StallWatch() {
  {
    MutexLock lock(mutex_);
    stopping_ = true;
  }
  stop_.Signal();
  thread_.join();
}

bool StallWatch::Run(absl::Duration& stall_budget, absl::FunctionRef<bool()> step,
                     absl::FunctionRef<void()> interrupt) {
  const absl::Time deadline = clock_.Now() + stall_budget;
  mutex_.Lock();
  const auto watched = steps_.insert(steps_.end(), {deadline, interrupt});
  mutex_.Unlock();
  const bool result = step();
  stall_budget = deadline - clock_.Now();
  // The watcher looks only once a second, so it would miss a series of short steps.
  if (stall_budget <= absl::ZeroDuration()) interrupt();
  MutexLock lock(mutex_);
  steps_.erase(watched);
  return result;
}

void StallWatch::Watch() {
  MutexLock lock(mutex_);
  while (!stopping_) {
    stop_.WaitFor(mutex_, absl::Seconds(1));
    const absl::Time now = clock_.Now();
    for (Step& step : steps_) {
      if (now < step.deadline) continue;
      step.deadline = absl::InfiniteFuture();
      step.interrupt();  // Holding the lock stops Run from returning meanwhile.
    }
  }
}

}  // namespace kvloft
