// Ends streams whose client has stopped sending or reading, so that it cannot keep a thread and a
// buffer for ever. Any thread may call it.
#pragma once

#include <list>
#include <thread>

#include "absl/functional/function_ref.h"
#include "common/clock.h"
#include "common/mutex.h"

namespace kvloft {

class StallWatch {
 public:
  static constexpr absl::Duration kLimit = absl::Seconds(30);

  StallWatch();
  ~StallWatch();

  // Returns what `step` does. If that takes longer than `patience`, from which its time is taken,
  // another thread calls `interrupt`, which must not wait.
  bool Run(absl::Duration& stall_budget, absl::FunctionRef<bool()> step,
           absl::FunctionRef<void()> interrupt);

 private:
  struct Step {
    absl::Time deadline;
    absl::FunctionRef<void()> interrupt;
  };

  void Watch();

  const SteadyClock clock_;
  Mutex mutex_;
  CondVar stop_;
  std::list<Step> steps_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace kvloft
