// The thread that keeps a shared tier's catalog and its store in step. In rounds, it publishes this
// daemon's news, polls for the others', makes room and starts writes. Any thread may call it.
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
  // A tier that takes `size_share` of the room there is grows by that part of what it finds stored.
  SyncLoop(SharedTierContext& context, PackWriter& writer, double size_share)
      : context_(context),
        writer_(writer),
        size_share_(size_share),
        journal_(context),
        collector_(context) {}

  // Returns after Stop.
  void Run();
  void Stop();

  // As Tier::EraseDead.
  void EraseDead(Tier::EraseDone done);
  // Until the journal has been read for the first time.
  void WaitUntilJoined(absl::Duration at_most);
  // What is wrong, as of the last round. DeadlineExceeded while one outlasts the grace period.
  absl::Status status() const;
  // Whether the last poll succeeded, and none hangs.
  bool reachable() const;

 private:
  absl::Status Round();
  absl::Status Publish();
  absl::Status Poll();
  absl::Status Sweep();
  absl::Status Collect(bool makes_room);
  void EndEraseIfDone(const absl::Status& round);

  SharedTierContext& context_;
  PackWriter& writer_;
  const double size_share_;

  // These belong to Run.
  Journal journal_;
  GarbageCollector collector_;
  absl::Time next_poll_ = absl::InfinitePast();
  absl::Time pause_end_ = absl::InfiniteFuture();  // Only finite during a pause in writing.
  absl::Status polled_;
  bool polled_once_ = false;
  bool erasing_ = false;
  // The purges that the packs were last judged by. Null if they must be judged again.
  std::shared_ptr<const PurgeLedger> judged_by_;
  std::shared_ptr<const PurgeLedger> sweep_asked_for_;
  bool all_deleted_ = false;

  mutable Mutex mutex_;
  CondVar joined_changed_;
  bool joined_ ABSL_GUARDED_BY(mutex_) = false;
  bool answers_ ABSL_GUARDED_BY(mutex_) = true;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Time round_began_ ABSL_GUARDED_BY(mutex_) = absl::InfiniteFuture();  // Finite during one.
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
  Tier::EraseDone erase_done_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvloft
