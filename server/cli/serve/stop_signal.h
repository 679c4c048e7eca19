// Turns SIGTERM and SIGINT into a request to stop, and bounds how long the stop may take.
#pragma once

#include <atomic>
#include <thread>

#include "absl/time/time.h"

namespace kvloft {

class StopSignal {
 public:
  // Construct it before any other thread, so that all inherit its signal mask. If it still exists
  // `limit` after the first signal, it ends the process, with status 1 unless SetWorkDone came.
  explicit StopSignal(absl::Duration limit);
  ~StopSignal();

  // Returns once a signal has come.
  void Wait() const { received_.wait(0); }
  // Whether a second signal has asked to skip what can be skipped.
  bool received_twice() const { return received_ > 1; }
  // Only letting go is left, which takes long for a large pinned pool and is no failure. It is
  // given a second.
  void SetWorkDone() { work_done_ = true; }

 private:
  void Watch(absl::Duration limit);

  std::atomic<int> received_ = 0;
  std::atomic<bool> work_done_ = false;
  std::atomic<bool> closing_ = false;
  std::thread watcher_;
};

}  // namespace kvloft
