// What the cache's asynchronous work runs on. Any thread may use it.
#pragma once

#include "common/clock.h"
#include "common/inflight_tracker.h"
#include "common/thread_pool.h"

namespace kvloft {

struct Runtime {
  ThreadPool& workers;  // They copy and checksum.
  const Clock& clock;   // A steady one, for deadlines.
  // Whatever will call back into the cache holds a guard of this, and ~Cache waits for them all.
  InflightTracker inflight;
};

}  // namespace kvloft
