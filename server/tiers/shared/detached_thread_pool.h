// Threads for calls that may never return. Most are made as they are needed, and nothing ever
// joins them. Any thread may post.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "common/mutex.h"
#include "common/task_queue.h"

namespace kvloft {

class DetachedThreadPool {
 public:
  using Task = TaskQueue::Task;

  // `name` shows in top and gdb, and is at most 15 characters long.
  DetachedThreadPool(std::string name, size_t max_threads)
      : name_(std::move(name)), max_threads_(max_threads) {}

  // Call it first. It starts the threads that go on with the tasks when the process can start no
  // more. Each thread keeps `owner`, which must own this object, alive until it ends.
  absl::Status Start(std::weak_ptr<void> owner, size_t least_threads);

  // Tasks begin in the order given. Callers bound how much they post.
  void Post(Task task);
  // Runs `each` for 0 to `count` - 1 side by side, and returns when all have. Gives a failure if
  // there was one, after which no more are begun.
  absl::Status ForEach(size_t count, absl::FunctionRef<absl::Status(size_t)> each);

  // Lets the threads end once nothing is queued. Waits for that, but no longer than `patience`.
  void Stop(absl::Duration patience);

 private:
  absl::Status AddThread() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Run();
  bool Retire();

  const std::string name_;
  const size_t max_threads_;
  std::weak_ptr<void> owner_;

  TaskQueue queue_;
  Mutex mutex_;  // Held around each push, so that no task is left to a thread that is ending.
  CondVar ended_;
  size_t threads_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace kvloft
