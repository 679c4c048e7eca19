#include "common/thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>

#include "absl/cleanup/cleanup.h"

namespace kvloft {

ThreadPool::ThreadPool(const std::string& name, int threads) {
  // If a thread cannot be started, the exception skips the destructor.
  absl::Cleanup join_the_others = [this] {
    queue_.Close();
    for (std::thread& thread : threads_) thread.join();
  };
  for (int i = 0; i < threads; ++i) {
    std::thread& thread = threads_.emplace_back([this] { queue_.Serve(); });
    pthread_setname_np(thread.native_handle(), name.c_str());
  }
  std::move(join_the_others).Cancel();
}

ThreadPool::~ThreadPool() {
  queue_.Close();
  for (std::thread& thread : threads_) thread.join();
}

int UsableCores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

}  // namespace kvloft
