#include "server/tiers/shared/detached_thread_pool.h"

#include <pthread.h>

#include <algorithm>

#include "common/clock.h"
#include "common/status.h"
#include "common/threads.h"

namespace kvloft {
namespace {

// The state of one ForEach. Helpers that begin after it has returned find nothing left to do.
class Loop {
 public:
  Loop(size_t count, absl::FunctionRef<absl::Status(size_t)> each) : count_(count), each_(each) {}

  void Help() {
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
    Help();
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

absl::Status DetachedThreadPool::Start(std::weak_ptr<void> owner, size_t least_threads) {
  owner_ = std::move(owner);
  MutexLock lock(mutex_);
  while (threads_ < least_threads) KVLOFT_RETURN_IF_ERROR(AddThread());
  return absl::OkStatus();
}

absl::Status DetachedThreadPool::AddThread() {
  KVLOFT_RETURN_IF_ERROR(StartDetached([this, owner = owner_.lock()] { Run(); }));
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
  const auto loop = std::make_shared<Loop>(count, each);
  for (size_t helpers = 1; helpers < std::min(count, max_threads_); ++helpers) {
    Post([loop] { loop->Help(); });
  }
  return loop->Finish();
}

void DetachedThreadPool::Stop(absl::Duration patience) {
  const SteadyClock clock;
  const absl::Time deadline = clock.Now() + patience;
  queue_.Close();
  MutexLock lock(mutex_);
  while (threads_ > 0 && ended_.WaitFor(mutex_, deadline - clock.Now())) {
  }
}

void DetachedThreadPool::Run() {
  pthread_setname_np(pthread_self(), name_.c_str());
  queue_.Serve();
  while (!Retire()) queue_.Serve();
}

// False if a task has come since the queue was found empty.
bool DetachedThreadPool::Retire() {
  MutexLock lock(mutex_);
  if (!queue_.empty()) return false;
  if (--threads_ == 0) ended_.SignalAll();
  return true;
}

}  // namespace kvloft
