// Threads for calls that may wait, with a limit on how many are taken on. Parties take turns, and
// none gets more than half of several threads. Any thread may post.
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

  // `what` names the tasks in an error, in the plural.
  FairThreadPool(const std::string& name, int threads, const std::string& what);

  // Runs `task` once: on a worker with OK, or here and now with the reason for refusing it.
  void Post(const std::string& owner, Task task);

 private:
  struct QueuedTask {
    Task task;
    FairLimiter::Permit permit;
  };
  struct OwnerQueue {
    std::deque<QueuedTask> waiting;
    int runners = 0;  // Posted to the workers, or running.
  };

  void RunNext(const std::string& owner);

  FairLimiter limiter_;
  Mutex mutex_;
  absl::flat_hash_map<std::string, OwnerQueue> queues_ ABSL_GUARDED_BY(mutex_);
  ThreadPool workers_;
};

}  // namespace kvloft
