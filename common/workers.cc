#include "common/workers.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <utility>

namespace kvloft {

Workers::Workers(const std::string& name, int threads) {
  for (int i = 0; i < threads; ++i) {
    pthread_setname_np(threads_.emplace_back([this] { Run(); }).native_handle(), name.c_str());
  }
}

Workers::~Workers() {
  {
    MutexLock lock(mutex_);
    stopping_ = true;
  }
  posted_.SignalAll();
  for (std::thread& thread : threads_) thread.join();
}

void Workers::Post(Task task) {
  // Signalled under the lock: once the task has run, its owner may destroy this object.
  MutexLock lock(mutex_);
  tasks_.push_back(std::move(task));
  posted_.Signal();
}

void Workers::WaitUntilIdle() {
  MutexLock lock(mutex_);
  while (running_ > 0 || !tasks_.empty()) idle_.Wait(mutex_);
}

void Workers::Run() {
  mutex_.Lock();
  while (!tasks_.empty() || !stopping_) {
    if (tasks_.empty()) {
      posted_.Wait(mutex_);
      continue;
    }
    Task task = std::move(tasks_.front());
    tasks_.pop_front();
    ++running_;
    mutex_.Unlock();
    task();
    task = nullptr;  // What it captured may post as it is destroyed.
    mutex_.Lock();
    if (--running_ == 0 && tasks_.empty()) idle_.SignalAll();
  }
  mutex_.Unlock();
}

int UsableCores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

}  // namespace kvloft
