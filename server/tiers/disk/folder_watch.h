// Calls a function about once a second, on a thread of its own, until it is destroyed.
#pragma once

#include <functional>
#include <thread>

#include "common/mutex.h"

namespace kvloft {

class FolderWatch {
 public:
  explicit FolderWatch(std::function<void()> look);
  ~FolderWatch();

 private:
  bool Pause();

  Mutex mutex_;
  CondVar changed_;
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace kvloft
