#include "server/tiers/shared/sync_loop.h"

#include <algorithm>
#include <utility>

#include "common/status.h"

namespace kvloft {

void SyncLoop::Run() {
  for (;; context_.wakeup.Wait(std::min(next_poll_, backoff_end_) - context_.clock.Now())) {
    {
      MutexLock lock(mutex_);
      if (stopping_) break;
      round_began_ = context_.clock.Now();
      if (erase_done_ && !std::exchange(erasing_, true)) {
        marked_for_ = nullptr;  // Packs may have expired.
        next_poll_ = absl::InfinitePast();
      }
    }
    const absl::Status status = RunRound();
    EndEraseIfDone(status);
    MutexLock lock(mutex_);
    round_began_ = absl::InfiniteFuture();
    last_poll_ok_ = poll_status_.ok();
    status_ = status;
    status_.Update(writer_.status());
  }
  if (poll_status_.ok()) Publish().IgnoreError();
}

void SyncLoop::Stop() {
  Tier::EraseDone done;
  {
    MutexLock lock(mutex_);
    stopping_ = true;
    done = std::exchange(erase_done_, nullptr);
  }
  context_.wakeup.Notify();
  if (done) done(absl::CancelledError("the daemon is stopping"));
}

void SyncLoop::EraseDead(Tier::EraseDone done) {
  MutexLock lock(mutex_);
  erase_done_ = std::move(done);
  context_.wakeup.Notify();
}

void SyncLoop::WaitForFirstPoll(absl::Duration limit) {
  const absl::Time deadline = context_.clock.Now() + limit;
  MutexLock lock(mutex_);
  while (!first_poll_done_ &&
         first_poll_changed_.WaitFor(mutex_, deadline - context_.clock.Now())) {
  }
}

absl::Status SyncLoop::status() const {
  MutexLock lock(mutex_);
  if (context_.clock.Now() - context_.grace > round_began_) {
    return absl::DeadlineExceededError("a poll or a delete hangs; check the storage");
  }
  return status_;
}

bool SyncLoop::reachable() const {
  MutexLock lock(mutex_);
  return last_poll_ok_ && context_.clock.Now() - context_.grace <= round_began_;
}

// A failed step skips only the steps that depend on it. For example, a store that is too full to
// publish to is still polled, and its garbage is still collected.
absl::Status SyncLoop::RunRound() {
  writer_.CollectWritten();
  if (context_.clock.Now() >= backoff_end_) backoff_end_ = absl::InfiniteFuture();
  const bool reserves = polled_once_ && context_.identity.met() &&
                        backoff_end_ == absl::InfiniteFuture() && writer_.Reserve();
  const bool due = context_.clock.Now() >= next_poll_;
  const bool reconciled = collector_.BeforePoll();
  // Uses alone are not urgent, so they wait for another change or for the next poll.
  absl::Status status =
      due || context_.catalog.HasUnpublishedPacks() ? Publish() : absl::OkStatus();
  writer_.OnPublished(status);

  const bool polls = due || reserves || reconciled;
  if (polls) poll_status_ = Poll();
  if (reserves && journal_.WriteBackoff() > absl::ZeroDuration()) {
    backoff_end_ = context_.clock.Now() + journal_.WriteBackoff();
  }
  if (!poll_status_.ok()) {
    writer_.StartWrites(poll_status_);
    writer_.FailWaiting(poll_status_);
    return poll_status_;
  }
  if (polls && !context_.read_only) {
    status.Update(journal_.PublishIdentity());
    status.Update(journal_.PublishPurges());
    if (journal_.TakeFilesLost()) collector_.ReconcileSoon();
    status.Update(Reconcile());
  }
  status.Update(CollectGarbage(/*may_evict=*/reserves || reconciled));
  // Packs that could not be deleted still count, so StartWrites cancels whatever does not fit.
  writer_.StartWrites(absl::OkStatus());
  if (context_.read_only) return status;
  status.Update(collector_.ExamineUnfinished());
  if (polls) status.Update(journal_.Compact());
  return status;
}

absl::Status SyncLoop::Publish() {
  if (!context_.read_only) return journal_.Publish();
  context_.catalog.TakeUnpublished();
  return absl::OkStatus();
}

absl::Status SyncLoop::Poll() {
  absl::Status status = journal_.Poll();
  next_poll_ = context_.clock.Now() + context_.poll;
  if (absl::IsAborted(status)) return absl::UnavailableError(status.message());
  if (!status.ok() || std::exchange(polled_once_, true)) return status;
  const ArenaUsage usage = context_.catalog.Usage();
  context_.catalog.SetSize(usage.capacity_bytes +
                           static_cast<uint64_t>(size_share_ * usage.used_bytes));
  context_.wakeup.Notify();  // Writes have been waiting for the first poll.
  MutexLock lock(mutex_);
  first_poll_done_ = true;
  first_poll_changed_.SignalAll();
  return absl::OkStatus();
}

// After a purge, only a listing of the store can prove that no purged file is left.
absl::Status SyncLoop::Reconcile() {
  const std::shared_ptr<const PurgeLedger> purges = context_.catalog.rules()->purges;
  if (std::exchange(reconcile_requested_for_, purges) != purges) collector_.ReconcileSoon();
  return collector_.AfterPoll();
}

// A daemon evicts only when it has reserved packs or finished a listing. Otherwise every idle
// daemon would delete the same packs too.
absl::Status SyncLoop::CollectGarbage(bool may_evict) {
  const std::shared_ptr<const PurgeLedger> purges = context_.catalog.rules()->purges;
  if (marked_for_ != purges) marked_for_ = context_.catalog.MarkDeadPacks() ? purges : nullptr;
  if (may_evict) context_.catalog.MarkUntilAllFits();
  do {
    KVLOFT_ASSIGN_OR_RETURN(all_deleted_, collector_.DeleteSome());
  } while (!all_deleted_ && may_evict && context_.catalog.Overfull());
  if (!all_deleted_) context_.wakeup.Notify();
  return absl::OkStatus();
}

void SyncLoop::EndEraseIfDone(const absl::Status& round) {
  if (!erasing_ || (round.ok() && !context_.identity.met())) return;
  const std::shared_ptr<const PurgeLedger> purges = context_.catalog.rules()->purges;
  absl::Status outcome = round;
  if (outcome.ok() && context_.read_only && !journal_.HasAllPurges()) {
    outcome = absl::FailedPreconditionError(
        "it is read-only here and keeps its copies; purge on a daemon that writes to it");
  }
  const bool reconciled =
      context_.read_only || purges->empty() || collector_.reconciled_for() == purges;
  if (outcome.ok() &&
      !(journal_.HasAllPurges() && marked_for_ == purges && all_deleted_ && reconciled)) {
    return;
  }
  erasing_ = false;
  Tier::EraseDone done;
  {
    MutexLock lock(mutex_);
    done = std::exchange(erase_done_, nullptr);
  }
  if (done) done(outcome);
}

}  // namespace kvloft
