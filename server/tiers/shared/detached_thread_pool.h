// A thread pool for storage calls that may never return, such as those on a dead NFS mount. Threads
// start on demand and are never joined, so a hung call cannot block shutdown. Any thread may call
// it.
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

  // Must be called first. Starts `min_threads`, which carry on with the tasks if the process can
  // start no more. Each thread holds a copy of `self` until it ends. So `self` should be an
  // aliasing pointer to this pool that owns everything which the tasks use.
  absl::Status Start(const std::shared_ptr<DetachedThreadPool>& self, size_t min_threads);

  // Tasks start in the order posted. The queue is unbounded, so callers limit what they post.
  void Post(Task task);
  // A parallel for loop over 0 to `count` - 1, in which the calling thread takes part. After a
  // failure no more items start. Returns the first failure, once all started items have ended.
  absl::Status ForEach(size_t count, absl::FunctionRef<absl::Status(size_t)> each);

  // Lets the threads end once the queue is empty, and waits up to `timeout` for them.
  void Stop(absl::Duration timeout);

 private:
  absl::Status AddThread() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Run();
  bool TryExitThread();

  const std::string name_;
  const size_t max_threads_;
  std::weak_ptr<DetachedThreadPool> self_;

  TaskQueue queue_;
  Mutex mutex_{LockRank::kQueue};  // Held around each push, so that no task is left to a thread
                                   // that is ending.
  CondVar ended_;
  size_t threads_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace kvloft
