#include "server/tiers/shared/detached_thread_pool.h"

#include <pthread.h>

#include <algorithm>

#include "common/clock.h"
#include "common/status.h"
#include "common/threads.h"

namespace kvloft {
namespace {

// The state of one ForEach. A task that starts after ForEach has returned finds no item left.
class ParallelFor {
 public:
  ParallelFor(size_t count, absl::FunctionRef<absl::Status(size_t)> each)
      : count_(count), each_(each) {}

  void RunItems() {
    mutex_.Lock();
    while (next_ < count_ && status_.ok()) {
      const size_t index = next_++;
      ++running_;
      mutex_.Unlock();
      const absl::Status status = each_(index);
      mutex_.Lock();
      status_.Update(status);
      if (--running_ == 0) idle_.Signal();
    }
    mutex_.Unlock();
  }

  absl::Status Finish() {
    RunItems();
    MutexLock lock(mutex_);
    while (running_ > 0) idle_.Wait(mutex_);
    return status_;
  }

 private:
  const size_t count_;
  const absl::FunctionRef<absl::Status(size_t)> each_;
  Mutex mutex_;
  CondVar idle_;
  size_t next_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t running_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

absl::Status DetachedThreadPool::Start(const std::shared_ptr<DetachedThreadPool>& self,
                                       size_t min_threads) {
  self_ = self;
  MutexLock lock(mutex_);
  while (threads_ < min_threads) KVLOFT_RETURN_IF_ERROR(AddThread());
  return absl::OkStatus();
}

absl::Status DetachedThreadPool::AddThread() {
  KVLOFT_RETURN_IF_ERROR(StartDetached([this, self = self_.lock()] { Run(); }));
  ++threads_;
  return absl::OkStatus();
}

void DetachedThreadPool::Post(Task task) {
  MutexLock lock(mutex_);
  const size_t tasks = queue_.Push(std::move(task));
  if (threads_ == max_threads_ || tasks <= threads_) return;
  AddThread().IgnoreError();  // At the process's limit, the task waits for a thread that exists.
}

absl::Status DetachedThreadPool::ForEach(size_t count,
                                         absl::FunctionRef<absl::Status(size_t)> each) {
  const auto loop = std::make_shared<ParallelFor>(count, each);
  for (size_t helpers = 1; helpers < std::min(count, max_threads_); ++helpers) {
    Post([loop] { loop->RunItems(); });
  }
  return loop->Finish();
}

void DetachedThreadPool::Stop(absl::Duration timeout) {
  const SteadyClock clock;
  const absl::Time deadline = clock.Now() + timeout;
  queue_.Close();
  MutexLock lock(mutex_);
  while (threads_ > 0 && ended_.WaitFor(mutex_, deadline - clock.Now())) {
  }
}

void DetachedThreadPool::Run() {
  pthread_setname_np(pthread_self(), name_.c_str());
  queue_.Serve();
  while (!TryExitThread()) queue_.Serve();
}

// Returns false if a task has been posted since the queue was found empty.
bool DetachedThreadPool::TryExitThread() {
  MutexLock lock(mutex_);
  if (!queue_.empty()) return false;
  if (--threads_ == 0) ended_.SignalAll();
  return true;
}

}  // namespace kvloft
