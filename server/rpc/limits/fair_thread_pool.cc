#include "server/rpc/limits/fair_thread_pool.h"

#include <algorithm>
#include <utility>

namespace kvloft {
namespace {

constexpr uint64_t kMaxTasks = 1024;

}  // namespace

FairThreadPool::FairThreadPool(const std::string& name, int threads, const std::string& what)
    : limiter_(kMaxTasks, what + " under way", "try again"), workers_(name, threads) {}

void FairThreadPool::Post(const std::string& owner, Task task) {
  absl::StatusOr<FairLimiter::Permit> permit = limiter_.Take(owner);
  if (!permit.ok()) return task(permit.status());
  MutexLock lock(mutex_);
  OwnerQueue& queue = queues_[owner];
  queue.waiting.push_back({std::move(task), *std::move(permit)});
  if (queue.runners == std::max(workers_.threads() / 2, 1)) return;
  ++queue.runners;
  workers_.Post([this, owner] { RunNext(owner); });
}

void FairThreadPool::RunNext(const std::string& owner) {
  QueuedTask next;
  {
    MutexLock lock(mutex_);
    OwnerQueue& queue = queues_[owner];
    if (queue.waiting.empty()) {
      if (--queue.runners == 0) queues_.erase(owner);
      return;
    }
    next = std::move(queue.waiting.front());
    queue.waiting.pop_front();
  }
  next.task(absl::OkStatus());
  workers_.Post([this, owner] { RunNext(owner); });
}

}  // namespace kvloft
