#include "server/tiers/shared/sync_loop.h"

#include <algorithm>
#include <utility>

#include "common/status.h"

namespace kvloft {

void SyncLoop::Run() {
  for (;; context_.bell.Wait(std::min(next_poll_, pause_end_) - context_.clock.Now())) {
    {
      MutexLock lock(mutex_);
      if (stopping_) break;
      round_began_ = context_.clock.Now();
      if (erase_done_ && !std::exchange(erasing_, true)) {
        judged_by_ = nullptr;  // Packs may have expired.
        next_poll_ = absl::InfinitePast();
      }
    }
    const absl::Status status = Round();
    EndEraseIfDone(status);
    MutexLock lock(mutex_);
    round_began_ = absl::InfiniteFuture();
    answers_ = polled_.ok();
    status_ = status;
    status_.Update(writer_.status());
  }
  if (polled_.ok()) Publish().IgnoreError();
}

void SyncLoop::Stop() {
  Tier::EraseDone done;
  {
    MutexLock lock(mutex_);
    stopping_ = true;
    done = std::exchange(erase_done_, nullptr);
  }
  context_.bell.Ring();
  if (done) done(absl::CancelledError("the daemon is stopping"));
}

void SyncLoop::EraseDead(Tier::EraseDone done) {
  MutexLock lock(mutex_);
  erase_done_ = std::move(done);
  context_.bell.Ring();
}

void SyncLoop::WaitUntilJoined(absl::Duration at_most) {
  const absl::Time deadline = context_.clock.Now() + at_most;
  MutexLock lock(mutex_);
  while (!joined_ && joined_changed_.WaitFor(mutex_, deadline - context_.clock.Now())) {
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
  return answers_ && context_.clock.Now() - context_.grace <= round_began_;
}

// One failure stops only what depends on it: a full store is still read, and still collected.
absl::Status SyncLoop::Round() {
  writer_.Settle();
  if (context_.clock.Now() >= pause_end_) pause_end_ = absl::InfiniteFuture();
  const bool reserves = polled_once_ && context_.identity.met() &&
                        pause_end_ == absl::InfiniteFuture() && writer_.Reserve();
  const bool due = context_.clock.Now() >= next_poll_;
  const bool swept = collector_.BeforePoll();
  // Marks of use wait for other news, or for the next poll.
  absl::Status status =
      due || context_.catalog.HasUnpublishedPacks() ? Publish() : absl::OkStatus();
  writer_.Answer(status);

  const bool polls = due || reserves || swept;
  if (polls) polled_ = Poll();
  if (reserves && journal_.Pause() > absl::ZeroDuration()) {
    pause_end_ = context_.clock.Now() + journal_.Pause();
  }
  if (!polled_.ok()) {
    writer_.Start(polled_);
    writer_.FailWaiting(polled_);
    return polled_;
  }
  if (polls && !context_.read_only) {
    status.Update(journal_.PublishIdentity());
    status.Update(journal_.PublishPurges());
    if (journal_.TakeLoss()) collector_.SweepSoon();
    status.Update(Sweep());
  }
  status.Update(Collect(/*makes_room=*/reserves || swept));
  // What could not be deleted is still counted, so only what fits is written.
  writer_.Start(absl::OkStatus());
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
  context_.bell.Ring();  // For the writes that have waited.
  MutexLock lock(mutex_);
  joined_ = true;
  joined_changed_.SignalAll();
  return absl::OkStatus();
}

// After a purge, only the store's own listing can show that no file of it is left.
absl::Status SyncLoop::Sweep() {
  const std::shared_ptr<const PurgeLedger> purges = context_.catalog.rules()->purges;
  if (std::exchange(sweep_asked_for_, purges) != purges) collector_.SweepSoon();
  return collector_.AfterPoll();
}

// Only a writer makes room, or every idle daemon would delete the same packs too.
absl::Status SyncLoop::Collect(bool makes_room) {
  const std::shared_ptr<const PurgeLedger> purges = context_.catalog.rules()->purges;
  if (judged_by_ != purges) judged_by_ = context_.catalog.MarkDeadPacks() ? purges : nullptr;
  if (makes_room) context_.catalog.MarkUntilAllFits();
  do {
    KVLOFT_ASSIGN_OR_RETURN(all_deleted_, collector_.DeleteSome());
  } while (!all_deleted_ && makes_room && context_.catalog.Overfull());
  if (!all_deleted_) context_.bell.Ring();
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
  const bool swept = context_.read_only || purges->empty() || collector_.swept_for() == purges;
  if (outcome.ok() && !(journal_.HasAllPurges() && judged_by_ == purges && all_deleted_ && swept)) {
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
