// A watchdog that ends streams whose client has stopped sending or reading, so that such a client
// cannot occupy a thread and a buffer forever. Any thread may call it.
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

  // Runs `step`, returns its result and subtracts its time from `stall_budget`. If the budget runs
  // out, `interrupt` is called, possibly on another thread. `interrupt` must not block.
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
