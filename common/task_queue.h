// Tasks that wait for a thread, in the order given. The threads are its owner's. Any thread may
// make any call.
#pragma once

#include <cstddef>
#include <deque>

#include "absl/functional/any_invocable.h"
#include "common/mutex.h"

namespace kvloft {

class TaskQueue {
 public:
  using Task = absl::AnyInvocable<void()>;

  // Returns how many tasks are now queued or running.
  size_t Push(Task task);
  // Runs tasks on the caller's thread, until the queue is closed and empty.
  void Serve();
  // Tasks may still be pushed, and a thread that is in Serve runs them.
  void Close();

  bool empty() const;
  // Returns when no task is queued or running. Not for a task to call.
  void WaitUntilIdle();

 private:
  mutable Mutex mutex_;
  CondVar pushed_;
  CondVar idle_;
  std::deque<Task> tasks_ ABSL_GUARDED_BY(mutex_);
  size_t running_ ABSL_GUARDED_BY(mutex_) = 0;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace kvloft
