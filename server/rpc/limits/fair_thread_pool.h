// A thread pool with a bounded queue, for calls that may block. It serves the tasks' owners
// round-robin, and no owner gets more than half of the threads (but at least one). Any thread may
// post.
#pragma once

#include <deque>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "common/fair_limiter.h"
#include "common/mutex.h"
#include "common/thread_pool.h"

namespace kvloft {

class FairThreadPool {
 public:
  using Task = absl::AnyInvocable<void(const absl::Status&)>;

  // `what` is the plural noun by which error messages name the tasks.
  FairThreadPool(const std::string& name, int threads, const std::string& what);

  // Runs `task` exactly once: on a worker with OK or, if the queue is full, on the calling thread
  // with the error.
  void Post(const std::string& owner, Task task);

 private:
  struct QueuedTask {
    Task task;
    FairLimiter::Permit permit;
  };
  struct OwnerQueue {
    std::deque<QueuedTask> waiting;
    int runners = 0;  // How many RunNext calls are posted or running for this owner.
  };

  void RunNext(const std::string& owner);

  FairLimiter limiter_;
  Mutex mutex_{LockRank::kFrontEnd};
  absl::flat_hash_map<std::string, OwnerQueue> queues_ ABSL_GUARDED_BY(mutex_);
  ThreadPool workers_;
};

}  // namespace kvloft
