// A fixed set of threads that run tasks in the order given. Any thread may post.
#pragma once

#include <deque>
#include <string>
#include <thread>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "common/mutex.h"

namespace kvloft {

class Workers {
 public:
  using Task = absl::AnyInvocable<void()>;

  // `name` shows in top and gdb, and is at most 15 characters long.
  Workers(const std::string& name, int threads);
  // Runs what is queued, and what that posts, and then joins.
  ~Workers();

  // Never runs `task` on the caller's stack. Callers bound how much they post.
  void Post(Task task);
  // Returns when no task is queued or running. Not for a task to call.
  void WaitUntilIdle();
  int threads() const { return static_cast<int>(threads_.size()); }

 private:
  void Run();

  Mutex mutex_;
  CondVar posted_;
  CondVar idle_;
  std::deque<Task> tasks_ ABSL_GUARDED_BY(mutex_);
  int running_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::thread> threads_;
};

// How many cores this process may run on.
int UsableCores();

}  // namespace kvloft
