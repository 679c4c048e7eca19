// Carries out Tier::EraseDead for one arena, on a thread of its own. Any thread may call it.
//
// The ledger is synced first, so a crash at any later point leaves the chunks purged, and the scrub
// at the next start erases what is left of them.
#pragma once

#include <atomic>
#include <functional>
#include <memory>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "common/mutex.h"
#include "common/thread_pool.h"
#include "server/arena/arena.h"
#include "server/arena/format/arena_files.h"

namespace kvloft {

class Eraser {
 public:
  // What only the arena's owner can do. Each may wait.
  struct Owner {
    std::function<absl::Status(PageRange)> zero;
    // Returns once the records of all slots retired so far are cleared. May be null.
    std::function<void()> clear_records;
    // Drops the chunks whose pages hold another's bytes, before a purge erases. May be null.
    std::function<absl::Status()> drop_stale_records;
  };

  // The arena and the files must outlive it.
  Eraser(Arena& arena, const ArenaFiles& files, Owner owner);
  // Ends a scrub under way with an error.
  ~Eraser();

  void EraseDead(absl::AnyInvocable<void(absl::Status)> done);
  // For a folder that has been made anew.
  void StoreLedgerAgain();
  // For Tier::Places.
  PlaceReport Report() const;

 private:
  absl::Status Run();
  absl::Status StorePlaces();
  absl::Status EraseDirtyRegions(bool purging);
  absl::Status Sync();

  Arena& arena_;
  const ArenaFiles& files_;
  const Owner owner_;
  // These four belong to the thread.
  std::shared_ptr<const PlaceList> stored_places_;
  std::shared_ptr<const PurgeLedger> stored_;
  std::shared_ptr<const PurgeLedger> erased_ = std::make_shared<PurgeLedger>();
  bool unsynced_ = false;
  mutable Mutex mutex_;
  std::shared_ptr<const PlaceList> tried_places_ ABSL_GUARDED_BY(mutex_);
  std::atomic<bool> stopping_ = false;
  ThreadPool thread_{"kvloft-scrub", 1};
};

}  // namespace kvloft
