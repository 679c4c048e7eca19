// The part of DriveBay that waits for storage: it opens, watches and closes the drive.
#include <pthread.h>

#include <algorithm>
#include <utility>

#include "common/clock.h"
#include "common/log.h"
#include "common/status.h"
#include "server/tiers/disk/drive_bay.h"
#include "server/tiers/disk/open_drive.h"

namespace kvloft {
namespace {

constexpr absl::Duration kLookInterval = absl::Seconds(1);
constexpr absl::Duration kStopPoll = absl::Milliseconds(100);

void AnnounceAll(Arena& arena, Change change) {
  for (ListCursor cursor = 0; cursor;) cursor = arena.Announce(*cursor, change);
}

// Storage that says it is full has answered, and can be read.
absl::Status ProbeAndWait(Drive& drive) {
  Mutex mutex;
  CondVar changed;
  std::optional<absl::Status> outcome;
  drive.Probe([&](const absl::Status& status) {
    MutexLock lock(mutex);
    outcome = status;
    changed.Signal();
  });
  MutexLock lock(mutex);
  while (!outcome) changed.Wait(mutex);
  return absl::IsResourceExhausted(*outcome) ? absl::OkStatus() : *outcome;
}

}  // namespace

void DriveBay::Start(const std::vector<std::shared_ptr<DriveBay>>& bays) {
  for (const std::shared_ptr<DriveBay>& bay : bays) {
    if (bay.get() != this) neighbours_.push_back(bay);
  }
  keeper_ = std::thread([self = shared_from_this()] { self->TryPin(); });
  pthread_setname_np(keeper_.native_handle(), "kvloft-drive");
}

void DriveBay::OpenFirst() {
  const absl::Status status = Open(/*late=*/false);
  MutexLock lock(mutex_);
  first_outcome_ = status;
  next_attempt_ = SteadyClock().Now() + kLookInterval;
}

void DriveBay::Stop() {
  Tier::EraseDone done;
  {
    MutexLock lock(mutex_);
    stopping_ = true;
    in_service_ = false;
    observer_ = nullptr;
    if (drive_ != nullptr) drive_->arena().Observe(nullptr);
    done = std::exchange(erase_done_, nullptr);
    changed_.SignalAll();
  }
  if (done) done(absl::CancelledError("the daemon is stopping"));
}

void DriveBay::AwaitStop(absl::Duration& patience) {
  if (!keeper_.joinable()) return;
  {
    MutexLock lock(mutex_);
    while (!stopped_) {
      if (patience <= absl::ZeroDuration()) return keeper_.detach();
      if (!changed_.WaitFor(mutex_, kStopPoll)) patience -= kStopPoll;
    }
  }
  keeper_.join();
}

void DriveBay::TryPin() {
  while (Pause()) {
    if (const std::shared_ptr<Drive> drive = InService()) Look(*drive);
    Close();
    std::erase_if(closed_, [](const std::shared_ptr<Drive>& drive) {
      return drive.use_count() == 1 && drive->arena().Usage().pinned_bytes == 0;
    });
    {
      MutexLock lock(mutex_);
      const bool due = !waiters_.empty() || SteadyClock().Now() >= next_attempt_;
      if (drive_ != nullptr || !first_outcome_ || stopping_ || !due) continue;
    }
    Open(/*late=*/true).IgnoreError();
    RunWaiters();
  }
  Close();
  RunWaiters();
  closed_.clear();
  MutexLock lock(mutex_);
  stopped_ = true;
  changed_.SignalAll();
}

// False once the bay is stopping.
bool DriveBay::Pause() {
  MutexLock lock(mutex_);
  const bool has_work = !waiters_.empty() || (drive_ != nullptr && !in_service_);
  if (!stopping_ && !has_work) changed_.WaitFor(mutex_, kLookInterval);
  return !stopping_;
}

void DriveBay::Look(Drive& drive) {
  const absl::Status status = drive.Look();
  if (status.ok() && full_ && drive.RoundTrip().ok()) full_ = false;
  MutexLock lock(mutex_);
  if (!status.ok()) TakeOutOfService(status);
}

// `late` is for every attempt but the first, which the tier's own probe follows.
absl::Status DriveBay::Open(bool late) {
  absl::StatusOr<std::shared_ptr<Drive>> drive = OpenDrive(options_, folder_, volume_, late);
  absl::Status status = drive.status();
  if (status.ok() && late) status = ProbeAndWait(**drive);
  if (status.ok()) {
    PutInService(*drive);
    return status;
  }
  {
    MutexLock lock(mutex_);
    if (Named(status).message() == last_error_.message()) return status;
    NoteError(status);
    ++own_errors_;
  }
  if (late) LogError(options_.name, ": ", Named(status).message());
  return status;
}

// While the drive was away, its neighbours took the chunks that were stored again.
void DriveBay::DropCopiesOfNeighbours(Drive& drive) const {
  for (const std::weak_ptr<DriveBay>& neighbour : neighbours_) {
    const std::shared_ptr<DriveBay> bay = neighbour.lock();
    const std::shared_ptr<Drive> other = bay != nullptr ? bay->InService() : nullptr;
    for (ListCursor cursor = 0; other != nullptr && cursor;) {
      std::vector<ChunkId> ids;
      cursor = drive.arena().List(*cursor, ids);
      for (const ChunkId& id : ids) {
        if (other->arena().Contains(id)) drive.Discard(id);
      }
    }
  }
}

// Until the cache has put the drive in its list of places, a purge may be waiting for it.
void DriveBay::WaitUntilMet(const std::shared_ptr<Drive>& drive) {
  MutexLock lock(mutex_);
  place_ = drive->arena().place();
  arriving_ = drive;
  if (rules_ == nullptr) return;
  drive->arena().SetRules(*rules_);
  while (!stopping_ && !drive->arena().met()) changed_.Wait(mutex_);
}

// The only way into service, for the drives that open at start-up and for those that come later.
void DriveBay::PutInService(const std::shared_ptr<Drive>& drive) {
  WaitUntilMet(drive);
  bool in_use = false;  // Whether the cache has begun to use the tier.
  {
    MutexLock lock(mutex_);
    in_use = rules_ != nullptr;
  }
  if (in_use) DropCopiesOfNeighbours(*drive);
  {
    MutexLock lock(mutex_);
    arriving_ = nullptr;
    if (stopping_) return;
    drive->arena().Observe(observer_);
    weight_ = drive->arena().capacity_bytes();
    full_ = false;
    read_errors_in_a_row_ = write_errors_in_a_row_ = 0;
    probes_fail_since_.reset();
    served_since_ = SteadyClock().Now();
    drive_ = drive;
    in_service_ = true;
    if (rules_ == nullptr) return;
    BeginErase();  // For the purges that it has missed.
  }
  AnnounceAll(drive->arena(), Change::kStored);
  LogInfo(options_.name, ": ", folder_, " is in service; adopted ", drive->arena().Usage().chunks,
          " chunks");
}

// Does nothing unless a drive has left service and is still open.
void DriveBay::Close() {
  std::shared_ptr<Drive> drive;
  absl::Status cause;
  {
    MutexLock lock(mutex_);
    if (in_service_ || drive_ == nullptr) return;
    drive = drive_;
    cause = WhyAway();
  }
  if (!absl::IsCancelled(cause)) {
    LogError(options_.name, ": ", cause.message(), "; serving without this drive until it works");
    AnnounceAll(drive->arena(), Change::kDiscarded);
  }
  {
    MutexLock lock(mutex_);
    drive->arena().Observe(nullptr);
    while (!calls_.empty() || probe_waited_) changed_.Wait(mutex_);
  }
  drive->Close();
  closed_.push_back(drive);
  MutexLock lock(mutex_);
  former_counts_.AddCounts(drive->arena().Usage());
  errors_ += drive->table_errors().count;
  own_errors_ += drive->table_errors().count;
  drive_ = nullptr;
}

void DriveBay::RunWaiters() {
  std::vector<absl::AnyInvocable<void()>> waiters;
  {
    MutexLock lock(mutex_);
    // The drive may have lost its new files already.
    if (drive_ == nullptr || in_service_) renewing_ = false;
    waiters.swap(waiters_);
  }
  for (absl::AnyInvocable<void()>& waiter : waiters) waiter();
}

}  // namespace kvloft
