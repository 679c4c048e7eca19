// Deletes the packs that must go, and settles what crashes and accidents have left: a pack that no
// journal knows to be complete is taken in if its footer is intact, and otherwise deleted after the
// grace period. It only ever touches files whose names this version would give.
//
// One thread at a time may call it, and the calls block.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "common/mutex.h"
#include "server/tiers/shared/context.h"

namespace kvloft {

class GarbageCollector {
 public:
  explicit GarbageCollector(SharedTierContext& context) : context_(context) {}

  // Deletes doomed packs, but so few that polling goes on. True if none is left. One that
  // cannot be deleted is an error, but does not keep the others.
  absl::StatusOr<bool> DeleteSome();
  absl::Status ExamineUnfinished();

  // A sweep lists every pack, in the background. So it is done for a reason, and never when idle.
  void SweepSoon() { next_sweep_ = absl::InfinitePast(); }
  // Call these before and after a poll, which tells of the packs that were begun during the sweep.
  // The first is true if a sweep waits for one.
  bool BeforePoll();
  absl::Status AfterPoll();
  // The purges that were known before the last complete sweep began. Null before the first. A sweep
  // is complete when DeleteSome has deleted what it found, and then the store's remnants.
  const std::shared_ptr<const PurgeLedger>& swept_for() const { return swept_for_; }

 private:
  // The files that the catalog did not know.
  using Strays = absl::StatusOr<std::vector<PackName>>;

  absl::Status Examine(const PackName& name, bool overdue);
  void BeginSweep();
  Strays FindStrays();
  absl::Status FinishSweep();
  absl::Status EraseRemnants(const std::string& folder);

  SharedTierContext& context_;
  std::deque<PackName> new_strays_;  // Their footers are read without waiting.
  absl::Time next_sweep_ = absl::InfinitePast();
  absl::Time sweep_began_;
  absl::Duration sweep_took_;
  std::shared_ptr<const PurgeLedger> sweeping_for_;  // While a sweep is under way.
  std::shared_ptr<const PurgeLedger> listed_for_;    // Then, until the doomed packs have gone.
  std::shared_ptr<const PurgeLedger> erasing_for_;   // Then, while the remnants are erased.
  std::shared_ptr<const PurgeLedger> swept_for_;
  std::optional<Strays> found_before_poll_;

  Mutex mutex_;
  std::optional<Strays> found_ ABSL_GUARDED_BY(mutex_);
  std::optional<absl::Status> erased_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvloft
