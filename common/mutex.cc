#include "common/mutex.h"

#ifdef KVLOFT_CHECK_LOCKS

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <span>

namespace kvloft {
namespace {

struct HeldLock {
  const Mutex* mutex;
  LockRank rank;
  const char* file;
  int line;
};

// The locks that this thread holds, outermost first. Their ranks rise strictly, which bounds their
// number. These have no destructors, because locks are also taken while a thread exits.
thread_local std::array<HeldLock, 64> held_locks;
thread_local size_t held_lock_count = 0;

}  // namespace

void Mutex::Lock(const char* file, int line) {
  if (held_lock_count > 0 && held_locks[held_lock_count - 1].rank >= rank_) {
    const HeldLock& last = held_locks[held_lock_count - 1];
    // Not through the log, which has locks of its own.
    std::fprintf(stderr, "lock order: %s:%d takes a lock while that of %s:%d is held\n", file, line,
                 last.file, last.line);
    std::abort();
  }
  mutex_.lock();
  held_locks[held_lock_count++] = {this, rank_, file, line};
}

void Mutex::Unlock() {
  const auto removed =
      std::ranges::remove(std::span(held_locks).first(held_lock_count), this, &HeldLock::mutex);
  held_lock_count -= removed.size();
  mutex_.unlock();
}

}  // namespace kvloft

#endif  // KVLOFT_CHECK_LOCKS
