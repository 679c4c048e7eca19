// The supervisor thread of a DriveBay, which does all that waits for storage: it opens the drive,
// checks its health and closes it.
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

constexpr absl::Duration kCheckInterval = absl::Seconds(1);
constexpr absl::Duration kStopPoll = absl::Milliseconds(100);

void AnnounceAll(Arena& arena, Change change) {
  for (ListCursor cursor = 0; cursor;) cursor = arena.ReplayToObserver(*cursor, change);
}

// A full drive passes, because it has answered and can still be read.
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
  supervisor_ = std::thread([self = shared_from_this()] { self->Supervise(); });
  pthread_setname_np(supervisor_.native_handle(), "kvloft-drive");
}

void DriveBay::OpenFirst() {
  const absl::Status status = Open(/*late=*/false);
  MutexLock lock(mutex_);
  first_outcome_ = status;
  next_attempt_ = SteadyClock().Now() + kCheckInterval;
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

void DriveBay::AwaitStop(absl::Duration& time_left) {
  if (!supervisor_.joinable()) return;
  {
    MutexLock lock(mutex_);
    while (!stopped_) {
      if (time_left <= absl::ZeroDuration()) return supervisor_.detach();
      if (!changed_.WaitFor(mutex_, kStopPoll)) time_left -= kStopPoll;
    }
  }
  supervisor_.join();
}

void DriveBay::Supervise() {
  while (WaitForWork()) {
    if (const std::shared_ptr<Drive> drive = InService()) CheckHealth(*drive);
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

// Waits until there is work or the next check is due. Returns false once the bay is stopping.
bool DriveBay::WaitForWork() {
  MutexLock lock(mutex_);
  const bool has_work = !waiters_.empty() || (drive_ != nullptr && !in_service_);
  if (!stopping_ && !has_work) changed_.WaitFor(mutex_, kCheckInterval);
  return !stopping_;
}

void DriveBay::CheckHealth(Drive& drive) {
  const absl::Status status = drive.Look();
  if (status.ok() && full_ && drive.RoundTrip().ok()) full_ = false;
  MutexLock lock(mutex_);
  if (!status.ok()) TakeOutOfService(status);
}

// `late` is true for every attempt but the first, and has the drive probed before it serves. The
// first attempt needs no probe, because the cache probes the whole tier at start-up.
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
    if (WithFolder(status).message() == last_error_.message()) return status;
    RecordError(status);
    ++own_errors_;
  }
  if (late) LogError(options_.name, ": ", WithFolder(status).message());
  return status;
}

// Chunks that were stored again while the drive was out of service went to its neighbours. This
// drops the drive's own copies of those, so that each chunk is on one drive.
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

// Waits until the cache has added the drive to its list of places (see place_list.h). Before that,
// the drive may hold chunks of a purge that it has missed. At start-up there are no rules yet, and
// Serves makes the same check instead.
void DriveBay::WaitUntilListed(const std::shared_ptr<Drive>& drive) {
  MutexLock lock(mutex_);
  place_ = drive->arena().place();
  joining_ = drive;
  if (rules_ == nullptr) return;
  drive->arena().SetRules(*rules_);
  while (!stopping_ && !drive->arena().met()) changed_.Wait(mutex_);
}

// Every drive enters service through this, whether at start-up or later.
void DriveBay::PutInService(const std::shared_ptr<Drive>& drive) {
  WaitUntilListed(drive);
  bool in_use = false;  // Whether the cache has begun to use the tier.
  {
    MutexLock lock(mutex_);
    in_use = rules_ != nullptr;
  }
  if (in_use) DropCopiesOfNeighbours(*drive);
  {
    MutexLock lock(mutex_);
    joining_ = nullptr;
    if (stopping_) return;
    drive->arena().Observe(observer_);
    weight_ = drive->arena().capacity_bytes();
    full_ = false;
    read_errors_in_a_row_ = write_errors_in_a_row_ = 0;
    last_error_ = WithContext("before it rejoined", last_error_);
    probes_fail_since_.reset();
    served_since_ = SteadyClock().Now();
    drive_ = drive;
    in_service_ = true;
    if (rules_ == nullptr) return;
    BeginErase();  // This applies the purges that the drive has missed.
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
    cause = WhyOutOfService();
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
