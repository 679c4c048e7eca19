#include "common/mutex.h"

#ifdef KVLOFT_CHECK_LOCKS

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <set>
#include <span>
#include <string>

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
  // BEGIN
  for (size_t i = 0; i < held_lock_count; ++i) {
    const HeldLock& last = held_locks[i];
    if (last.rank < rank_) continue;
    static auto* m = new std::mutex;
    static auto* seen = new std::set<std::string>;
    std::lock_guard g(*m);
    std::string e = std::string(last.file) + ":" + std::to_string(last.line) + " " + file + ":" +
                    std::to_string(line);
    if (seen->insert(e).second)
      if (FILE* f = fopen("/tmp/edges.log", "a")) {
        fprintf(f, "%s\n", e.c_str());
        fclose(f);
      }
  }
  // END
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
