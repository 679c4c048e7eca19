// A fixed set of threads that run tasks in the order given. Any thread may post.
#pragma once

#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "common/task_queue.h"

namespace kvloft {

class ThreadPool {
 public:
  using Task = TaskQueue::Task;

  // `name` shows in top and gdb, and is at most 15 characters long.
  ThreadPool(const std::string& name, int threads);
  // Runs what is queued, and what that posts, and then joins.
  ~ThreadPool();

  // Never runs `task` on the caller's stack. Callers bound how much they post.
  void Post(Task task) { queue_.Push(std::move(task)); }
  // Returns when no task is queued or running. Not for a task to call.
  void WaitUntilIdle() { queue_.WaitUntilIdle(); }
  int threads() const { return static_cast<int>(threads_.size()); }

 private:
  TaskQueue queue_;
  std::vector<std::thread> threads_;
};

// How many cores this process may run on.
int UsableCores();

}  // namespace kvloft
