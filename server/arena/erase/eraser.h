// Implements Tier::EraseDead for one arena: it makes purges durable, and zeroes the bytes of purged
// and expired chunks. The arena has already stopped serving those when its rules changed.
//
// One run (Eraser::Run):
//  1. Writes and syncs the list of places and the purge ledger. A crash at any later point leaves
//     the chunks purged, and the run at the next start erases what is left of them.
//  2. Withdraws the dead chunks from the arena, which frees those that are not pinned.
//  3. Marks all free space that has ever held data (DirtyRegions). Evicted chunks leave no record
//     of whose they were, so any of it may hold purged bytes.
//  4. Takes the marked ranges from the arena a few at a time, has the owner clear their records and
//     zero them, and gives them back.
//  5. After a purge, repeats step 4 until no pinned page may hold purged bytes, for up to 30 s.
//     Such a page is either freed and zeroed, or overwritten by a chunk that is then published.
//  6. Syncs the data file and the table.
//
// Ownership: a range that the eraser has taken belongs to it alone, so zeroing needs no lock and
// cannot race with a write. Reads and writes go on throughout.
//
// Threads: any thread may call it. Runs, the Owner's functions and the callbacks all execute on the
// eraser's one thread, kvloft-erase.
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
  // The steps that only the arena's owner can perform. Each may block.
  struct Owner {
    std::function<absl::Status(PageRange)> zero;
    // Returns once the records of all slots freed so far are cleared. May be null.
    std::function<void()> clear_records;
    // Drops the chunks whose records lie over another chunk's bytes, as after a power loss. It is
    // called before a purge erases. May be null.
    std::function<absl::Status()> drop_stale_records;
  };

  // The arena and the files must outlive the eraser.
  Eraser(Arena& arena, const ArenaFiles& files, Owner owner);
  // Cancels a run in progress, whose callback then gets an error.
  ~Eraser();

  void EraseDead(absl::AnyInvocable<void(absl::Status)> done);
  // Writes the ledger and the list of places again, after the folder has been recreated.
  void RewriteLedger();
  // The arena's report for Tier::Places.
  PlaceReport Report() const;

 private:
  absl::Status Run();
  absl::Status StorePlaces();
  absl::Status EraseDirtyRegions(bool purging);
  absl::Status Sync();

  Arena& arena_;
  const ArenaFiles& files_;
  const Owner owner_;
  // Only the eraser's thread uses these four.
  std::shared_ptr<const PlaceList> stored_places_;
  std::shared_ptr<const PurgeLedger> stored_purges_;
  std::shared_ptr<const PurgeLedger> erased_purges_ = std::make_shared<PurgeLedger>();
  bool unsynced_ = false;
  mutable Mutex mutex_;
  std::shared_ptr<const PlaceList> tried_places_ ABSL_GUARDED_BY(mutex_);
  std::atomic<bool> stopping_ = false;
  ThreadPool thread_{"kvloft-erase", 1};
};

}  // namespace kvloft
