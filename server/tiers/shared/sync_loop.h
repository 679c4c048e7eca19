// The loop that synchronises a shared tier's catalog with its store. Each round publishes this
// daemon's changes, polls for the others', evicts, and starts writes. One thread calls Run, and any
// thread may call the other methods.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/status.h"
#include "common/mutex.h"
#include "server/tiers/shared/context.h"
#include "server/tiers/shared/garbage_collector.h"
#include "server/tiers/shared/journal.h"
#include "server/tiers/shared/pack_writer.h"

namespace kvloft {

class SyncLoop {
 public:
  // After the first poll, the tier's size grows by `size_share` of the bytes already stored. A
  // default size is a share of the free space, which leaves out the tier's own files.
  SyncLoop(SharedTierContext& context, PackWriter& writer, double size_share)
      : context_(context),
        writer_(writer),
        size_share_(size_share),
        journal_(context),
        collector_(context) {}

  // Returns after Stop.
  void Run();
  void Stop();

  // Implements Tier::EraseDead.
  void EraseDead(Tier::EraseDone done);
  // Waits until the journal has been read for the first time.
  void WaitForFirstPoll(absl::Duration limit);
  // The outcome of the last round, or DeadlineExceeded while a round outlasts the grace period.
  absl::Status status() const;
  // Whether the last poll succeeded and the current round does not hang.
  bool reachable() const;

 private:
  absl::Status RunRound();
  absl::Status Publish();
  absl::Status Poll();
  absl::Status Reconcile();
  absl::Status CollectGarbage(bool may_evict);
  void EndEraseIfDone(const absl::Status& round);

  SharedTierContext& context_;
  PackWriter& writer_;
  const double size_share_;

  // Only Run's thread uses these.
  Journal journal_;
  GarbageCollector collector_;
  absl::Time next_poll_ = absl::InfinitePast();
  absl::Time backoff_end_ = absl::InfiniteFuture();  // Finite while writes back off.
  absl::Status poll_status_;
  bool polled_once_ = false;
  bool erasing_ = false;
  // The purges that were in force when dead packs were last marked. Null if they must be marked
  // again.
  std::shared_ptr<const PurgeLedger> marked_for_;
  std::shared_ptr<const PurgeLedger> reconcile_requested_for_;
  bool all_deleted_ = false;

  mutable Mutex mutex_{LockRank::kTier};
  CondVar first_poll_changed_;
  bool first_poll_done_ ABSL_GUARDED_BY(mutex_) = false;
  bool last_poll_ok_ ABSL_GUARDED_BY(mutex_) = true;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Time round_began_ ABSL_GUARDED_BY(mutex_) = absl::InfiniteFuture();  // Finite during one.
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
  Tier::EraseDone erase_done_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvloft
