// Where calls wait for something that other calls give back. Any thread that may wait may call it.
#pragma once

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "common/mutex.h"

namespace kvloft {

class WaitingRoom {
 public:
  // Repeats `attempt` until the StatusOr that it returns is OK, or `give_up` says so.
  template <typename Attempt>
  auto Until(Attempt attempt, absl::FunctionRef<bool()> should_abort) {
    while (true) {
      auto result = attempt();
      if (result.ok() || should_abort()) return result;
      MutexLock lock(mutex_);
      returned_.WaitFor(mutex_, absl::Milliseconds(50));  // Also makes up for a missed signal.
    }
  }

  // Call it after giving something back.
  void Wake() { returned_.SignalAll(); }

 private:
  Mutex mutex_;
  CondVar returned_;
};

}  // namespace kvloft
