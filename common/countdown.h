// Runs a continuation once a known number of tasks have ended, like a std::latch that nobody waits
// for. Any thread may call it.
#pragma once

#include <atomic>
#include <cstddef>
#include <utility>

#include "absl/functional/any_invocable.h"

namespace kvloft {

class Countdown {
 public:
  // `tasks` is at least 1.
  Countdown(size_t tasks, absl::AnyInvocable<void()> continuation)
      : tasks_left_(tasks), continuation_(std::move(continuation)) {}

  // Each task calls this once. The last call runs the continuation, and then destroys it.
  void TaskEnded() {
    if (--tasks_left_ == 0) std::exchange(continuation_, nullptr)();
  }

 private:
  std::atomic<size_t> tasks_left_;
  absl::AnyInvocable<void()> continuation_;
};

}  // namespace kvloft
