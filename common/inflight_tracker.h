// A wait group with a watermark: one thread can wait for the work that others had begun by some
// moment, however much they begin after it. Any thread may call it.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/container/btree_set.h"
#include "common/mutex.h"

namespace kvloft {

class InflightTracker {
 public:
  // One piece of work, which is in flight for as long as this object exists.
  class Work {
   public:
    explicit Work(InflightTracker& tracker) : tracker_(tracker), number_(tracker.Add()) {}
    Work(const Work&) = delete;
    Work& operator=(const Work&) = delete;
    ~Work() { tracker_.Remove(number_); }

   private:
    InflightTracker& tracker_;
    const uint64_t number_;
  };

  std::shared_ptr<const Work> Begin() { return std::make_shared<const Work>(*this); }

  // Stands for all the work that has begun so far.
  uint64_t Watermark() const {
    MutexLock lock(mutex_);
    return next_;
  }

  // Whether all the work below `watermark` has ended. Waits at most `timeout` for that.
  bool WaitFor(uint64_t watermark, absl::Duration timeout) {
    MutexLock lock(mutex_);
    if (!EndedBelow(watermark)) ended_.WaitFor(mutex_, timeout);
    return EndedBelow(watermark);
  }

  void WaitForAll() {
    MutexLock lock(mutex_);
    while (!inflight_.empty()) ended_.Wait(mutex_);
  }

 private:
  bool EndedBelow(uint64_t watermark) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return inflight_.empty() || *inflight_.begin() >= watermark;
  }

  uint64_t Add() {
    MutexLock lock(mutex_);
    inflight_.insert(next_);
    return next_++;
  }

  void Remove(uint64_t number) {
    MutexLock lock(mutex_);
    inflight_.erase(number);
    ended_.SignalAll();
  }

  mutable Mutex mutex_;
  CondVar ended_;
  absl::btree_set<uint64_t> inflight_ ABSL_GUARDED_BY(mutex_);
  uint64_t next_ ABSL_GUARDED_BY(mutex_) = 0;
};

// The work is in flight until the last copy of its guard is gone.
using InflightGuard = std::shared_ptr<const InflightTracker::Work>;

}  // namespace kvloft
