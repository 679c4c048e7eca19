// Lets one thread wait for the work that others had begun by some moment, however much they begin
// after it. Any thread may call it.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/container/btree_set.h"
#include "common/mutex.h"

namespace kvloft {

// The work lasts until the last copy of its ticket is gone.
using InflightGuard = std::shared_ptr<const void>;

class InflightTracker {
 public:
  InflightGuard Issue() {
    MutexLock lock(mutex_);
    open_.insert(next_);
    return {this, [this, number = next_++](const void* /*unused*/) { Close(number); }};
  }

  // Stands for all tickets issued so far.
  uint64_t Mark() const {
    MutexLock lock(mutex_);
    return next_;
  }

  // Whether the tickets of `mark` are all closed. Waits at most `timeout` for that.
  bool WaitFor(uint64_t mark, absl::Duration timeout) {
    MutexLock lock(mutex_);
    if (!Closed(mark)) closed_.WaitFor(mutex_, timeout);
    return Closed(mark);
  }

  void WaitForAll() {
    MutexLock lock(mutex_);
    while (!open_.empty()) closed_.Wait(mutex_);
  }

 private:
  bool Closed(uint64_t mark) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return open_.empty() || *open_.begin() >= mark;
  }

  void Close(uint64_t number) {
    MutexLock lock(mutex_);
    open_.erase(number);
    closed_.SignalAll();
  }

  mutable Mutex mutex_;
  CondVar closed_;
  absl::btree_set<uint64_t> open_ ABSL_GUARDED_BY(mutex_);
  uint64_t next_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace kvloft
