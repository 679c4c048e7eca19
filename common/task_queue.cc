#include "common/task_queue.h"

#include <utility>

namespace kvloft {

size_t TaskQueue::Push(Task task) {
  // Signalled under the lock: once the task has run, its owner may destroy this object.
  MutexLock lock(mutex_);
  tasks_.push_back(std::move(task));
  pushed_.Signal();
  return tasks_.size() + running_;
}

void TaskQueue::Serve() {
  mutex_.Lock();
  while (!tasks_.empty() || !closed_) {
    if (tasks_.empty()) {
      pushed_.Wait(mutex_);
      continue;
    }
    Task task = std::move(tasks_.front());
    tasks_.pop_front();
    ++running_;
    mutex_.Unlock();
    task();
    task = nullptr;  // What it captured may push as it is destroyed.
    mutex_.Lock();
    if (--running_ == 0 && tasks_.empty()) idle_.SignalAll();
  }
  mutex_.Unlock();
}

void TaskQueue::Close() {
  MutexLock lock(mutex_);
  closed_ = true;
  pushed_.SignalAll();
}

bool TaskQueue::empty() const {
  MutexLock lock(mutex_);
  return tasks_.empty();
}

void TaskQueue::WaitUntilIdle() {
  MutexLock lock(mutex_);
  while (running_ > 0 || !tasks_.empty()) idle_.Wait(mutex_);
}

}  // namespace kvloft
