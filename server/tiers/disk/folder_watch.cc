#include "server/tiers/disk/folder_watch.h"

#include <pthread.h>

#include <utility>

namespace kvloft {

FolderWatch::FolderWatch(std::function<void()> look)
    : thread_([this, look = std::move(look)] {
        pthread_setname_np(pthread_self(), "kvloft-watch");
        while (Pause()) look();
      }) {}

FolderWatch::~FolderWatch() {
  {
    MutexLock lock(mutex_);
    closing_ = true;
    changed_.Signal();
  }
  thread_.join();
}

// False once it is closing.
bool FolderWatch::Pause() {
  MutexLock lock(mutex_);
  if (!closing_) changed_.WaitFor(mutex_, absl::Seconds(1));
  return !closing_;
}

}  // namespace kvloft
