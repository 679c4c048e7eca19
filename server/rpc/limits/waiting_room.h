// Lets calls wait for a resource that other calls release. Any thread that may block may call it.
#pragma once

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "common/mutex.h"

namespace kvloft {

class WaitingRoom {
 public:
  // Repeats `attempt` until it returns an OK StatusOr, or until `should_abort` returns true.
  template <typename Attempt>
  auto Until(Attempt attempt, absl::FunctionRef<bool()> should_abort) {
    while (true) {
      auto result = attempt();
      if (result.ok() || should_abort()) return result;
      MutexLock lock(mutex_);
      // The timeout also covers a missed signal.
      returned_.WaitFor(mutex_, absl::Milliseconds(50));
    }
  }

  // Call it after releasing the resource.
  void Wake() { returned_.SignalAll(); }

 private:
  Mutex mutex_;
  CondVar returned_;
};

}  // namespace kvloft
