// Turns SIGTERM and SIGINT into a request to stop, and bounds how long the stop may take.
#pragma once

#include <atomic>
#include <thread>

#include "absl/time/time.h"

namespace kvloft {

class StopSignal {
 public:
  // Construct it before any other thread starts, so that all threads inherit its signal mask. If it
  // still exists `limit` after the first signal, it ends the process, with status 1 unless
  // SetWorkDone was called.
  explicit StopSignal(absl::Duration limit);
  ~StopSignal();

  // Blocks until a signal has arrived.
  void Wait() const { received_.wait(0); }
  // A second signal asks the daemon to skip whatever can be skipped.
  bool received_twice() const { return received_ > 1; }
  // Declares that only freeing resources is left. That can take long for a large pinned pool, so a
  // second later the process exits with status 0 anyway.
  void SetWorkDone() { work_done_ = true; }

 private:
  void Watch(absl::Duration limit);

  std::atomic<int> received_ = 0;
  std::atomic<bool> work_done_ = false;
  std::atomic<bool> closing_ = false;
  std::thread watcher_;
};

}  // namespace kvloft
