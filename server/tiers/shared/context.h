// What every part of one shared tier works on. Any thread may use it.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>

#include "common/clock.h"
#include "common/mutex.h"
#include "server/tiers/shared/catalog.h"
#include "server/tiers/shared/detached_thread_pool.h"
#include "server/tiers/shared/identity.h"
#include "server/tiers/shared/object_store.h"

namespace kvloft {

// Wakes the one thread that keeps the catalog and the store in step.
class Wakeup {
 public:
  void Ring() {
    MutexLock lock(mutex_);
    rung_ = true;
    changed_.Signal();
  }

  // A ring since the last wait counts.
  void Wait(absl::Duration at_most) {
    MutexLock lock(mutex_);
    if (!rung_ && at_most > absl::ZeroDuration()) changed_.WaitFor(mutex_, at_most);
    rung_ = false;
  }

 private:
  Mutex mutex_;
  CondVar changed_;
  bool rung_ ABSL_GUARDED_BY(mutex_) = false;
};

struct SharedTierContext {
  const std::unique_ptr<ObjectStore> store;
  const bool read_only;
  const absl::Duration poll;
  // How long a file may be seen unfinished before its writer counts as dead. Each daemon measures
  // it on its own steady clock. To be wrong costs that file, and nothing else.
  const absl::Duration grace;

  Catalog catalog;
  Identity identity;
  SteadyClock clock;
  Wakeup bell;
  DetachedThreadPool readers{"kvloft-get", store->parallel_reads()};
  DetachedThreadPool writers{"kvloft-put", 16};
  DetachedThreadPool chores{"kvloft-shared", 32};
};

}  // namespace kvloft
