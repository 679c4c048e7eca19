// The calls of a DriveBay, and what they tell of the drive's health. The keeper is in
// drive_keeper.cc.
#include "server/tiers/disk/drive_bay.h"

#include <algorithm>
#include <utility>

#include "absl/strings/match.h"
#include "common/clock.h"
#include "common/status.h"

namespace kvloft {
namespace {

constexpr int kErrorsToFail = 3;
// The last drive of a tier is closed too once its probes have failed for this long.
constexpr absl::Duration kLastDriveGrace = absl::Seconds(5);
// A step of a scrub, or a probe, is several calls, one after another.
constexpr int kTimeoutsPerStep = 4;
constexpr absl::Duration kShortestStep = absl::Seconds(4);
constexpr absl::Duration kLongestStep = absl::Minutes(1);
// A drive that fails again soon after it has rejoined rests twice as long as the last time.
constexpr absl::Duration kShortestRest = absl::Seconds(1);
constexpr absl::Duration kLongestRest = absl::Seconds(16);
constexpr absl::Duration kServiceToForgive = absl::Seconds(30);

}  // namespace

DriveBay::DriveBay(DiskOptions options, std::string folder)
    : options_(std::move(options)),
      folder_(std::move(folder)),
      weight_(options_.size_bytes.value_or(0) / options_.paths.size() / kPageBytes * kPageBytes),
      place_{PlaceKind::kDrive, folder_} {}

std::shared_ptr<Drive> DriveBay::InService() const {
  MutexLock lock(mutex_);
  return Serves() ? drive_ : nullptr;
}

// A drive that has opened just before the first rules is in service, and not yet in their list.
bool DriveBay::Serves() const {
  return in_service_ && (rules_ == nullptr || drive_->arena().met());
}

std::optional<absl::Status> DriveBay::FirstOutcome() const {
  MutexLock lock(mutex_);
  return first_outcome_;
}

PlaceReport DriveBay::Place() const {
  MutexLock lock(mutex_);
  PlaceReport report = in_service_ ? drive_->Place() : place_;
  report.reachable = in_service_ || arriving_ != nullptr;
  return report;
}

void DriveBay::AddTo(TierState& state) const {
  MutexLock lock(mutex_);
  ArenaUsage usage = drive_ != nullptr ? drive_->arena().Usage() : ArenaUsage();
  ArenaUsage counts = former_counts_;
  if (!in_service_) counts.AddCounts(std::exchange(usage, {}));
  state.Add(usage);
  state.Add(counts);
  const Drive::Errors table = drive_ != nullptr ? drive_->table_errors() : Drive::Errors();
  const absl::Status error = !in_service_ ? WhyAway() : last_error_.ok() ? table.last : last_error_;
  state.drives.push_back(
      {.path = folder_,
       .in_service = in_service_,
       .healthy = in_service_ && !full_ &&
                  std::max(read_errors_in_a_row_, write_errors_in_a_row_) < kErrorsToFail,
       .capacity_bytes = usage.capacity_bytes,
       .used_bytes = usage.used_bytes,
       .errors = errors_ + table.count,
       .last_error = std::string(error.message())});
  state.io_errors += own_errors_ + table.count;
  absl::StrAppend(&state.detail, state.detail.empty() ? "" : ", ", folder_, " (",
                  in_service_ ? drive_->description() : "out of service", ")");
}

void DriveBay::SetRules(std::shared_ptr<const RetentionRules> rules) {
  MutexLock lock(mutex_);
  rules_ = std::move(rules);
  if (drive_ != nullptr) drive_->arena().SetRules(*rules_);
  if (arriving_ == nullptr) return;
  arriving_->arena().SetRules(*rules_);
  changed_.SignalAll();
}

void DriveBay::Observe(const Observer& observer) {
  MutexLock lock(mutex_);
  observer_ = observer;
  if (drive_ != nullptr) drive_->arena().Observe(observer_);
}

bool DriveBay::Read(const ChunkId& id, absl::Span<const Bytes> pages, Tier::ReadDone& done) {
  const std::shared_ptr<Drive> drive = BeginCall(id);
  if (drive == nullptr) return false;
  drive->Read(
      id, pages, [this, id, done = std::move(done)](absl::StatusOr<ReadResult> label) mutable {
        const bool answered =
            label.ok() || absl::IsNotFound(label.status()) || absl::IsDataLoss(label.status());
        EndCall(id, false, answered ? absl::OkStatus() : label.status());
        if (!answered) {
          // Aborted does not count towards the tier's breaker.
          const absl::Status error = Named(label.status());
          label = NeighbourIsInService() ? absl::AbortedError(error.message()) : error;
        }
        done(std::move(label));
      });
  return true;
}

bool DriveBay::Write(const ChunkInfo& chunk, uint64_t checksum, const std::vector<Bytes>& pages,
                     Tier::WriteDone& done) {
  const std::shared_ptr<Drive> drive = BeginCall(chunk.id);
  if (drive == nullptr) return false;
  drive->Write(chunk, checksum, pages,
               [this, id = chunk.id,
                done = std::move(done)](absl::StatusOr<std::unique_ptr<TierPin>> hold) mutable {
                 const bool failed = Drive::IsFault(hold.status());
                 const bool serves = EndCall(id, true, failed ? hold.status() : absl::OkStatus());
                 if (failed) hold = Named(hold.status());
                 if (hold.ok() && !serves) hold = Named(absl::InternalError("it has failed"));
                 done(std::move(hold));
               });
  return true;
}

// The drive is not closed until the call has ended.
std::shared_ptr<Drive> DriveBay::BeginCall(const ChunkId& id) {
  MutexLock lock(mutex_);
  if (!Serves()) return nullptr;
  ++calls_[id];
  return drive_;
}

// Returns whether the drive is still in service.
bool DriveBay::EndCall(const ChunkId& id, bool write, const absl::Status& status) {
  const bool dispensable = !status.ok() && NeighbourIsInService();
  MutexLock lock(mutex_);
  if (const auto call = calls_.find(id); --call->second == 0) calls_.erase(call);
  if (!in_service_) {
    changed_.SignalAll();
    return false;
  }
  int& in_a_row = write ? write_errors_in_a_row_ : read_errors_in_a_row_;
  if (status.ok()) {
    in_a_row = 0;
  } else if (write && Drive::IsLoss(status)) {
    TakeOutOfService(status);
  } else {
    NoteError(status);
    if (write && Drive::IsFull(status)) {
      full_ = true;
    } else if (++in_a_row >= kErrorsToFail && dispensable) {
      TakeOutOfService(absl::InternalError(status.message()));
    }
  }
  return in_service_;
}

bool DriveBay::BlameFor(const ChunkId& id) {
  const bool dispensable = NeighbourIsInService();
  MutexLock lock(mutex_);
  if (!calls_.contains(id)) return false;
  if (!in_service_) return true;
  const absl::Status cause = absl::DeadlineExceededError("a read or a write has had no answer");
  if (dispensable) {
    TakeOutOfService(cause);
  } else if (std::max(read_errors_in_a_row_, write_errors_in_a_row_) < kErrorsToFail) {
    NoteFailing(cause);  // The guard asks again and again about the same call.
  }
  return true;
}

void DriveBay::Probe(Tier::ProbeDone done) {
  absl::Status refusal;
  {
    MutexLock lock(mutex_);
    if (in_service_ && !probe_waited_) {
      probe_waited_.emplace();
      return drive_->Probe([this, done = std::move(done)](const absl::Status& status) mutable {
        Probed(status);
        done(status);
      });
    }
    refusal = in_service_ ? Named(absl::UnavailableError("a probe has had no answer")) : WhyAway();
  }
  done(refusal);
}

void DriveBay::Probed(const absl::Status& status) {
  const bool dispensable = NeighbourIsInService();
  const absl::Time now = SteadyClock().Now();
  MutexLock lock(mutex_);
  probe_waited_.reset();
  if (!in_service_) return changed_.SignalAll();
  full_ = absl::IsResourceExhausted(status);
  if (status.ok() || full_) {
    if (full_) last_error_ = status;
    read_errors_in_a_row_ = write_errors_in_a_row_ = 0;
    return probes_fail_since_.reset();
  }
  if (!probes_fail_since_) probes_fail_since_ = now;
  const bool hopeless = Drive::IsLoss(status) || now - *probes_fail_since_ >= kLastDriveGrace;
  dispensable || hopeless ? TakeOutOfService(status) : NoteFailing(status);
}

void DriveBay::EraseDead(Tier::EraseDone done) {
  absl::Status refusal;
  {
    MutexLock lock(mutex_);
    if (Serves()) {
      erase_done_ = std::move(done);
      erase_stalled_ = absl::ZeroDuration();
      return BeginErase();
    }
    const bool retired =
        rules_ != nullptr && rules_->places != nullptr && rules_->places->IsRetired(folder_);
    if (!retired) refusal = WhyAway();
  }
  done(refusal);
}

// Scrubs do not pile up behind one that hangs: the next begins when that has ended.
void DriveBay::BeginErase() {
  ++erases_asked_;
  if (std::exchange(erasing_, true)) return;
  drive_->EraseDead(
      [this, number = erases_asked_](const absl::Status& status) { Scrubbed(number, status); });
}

void DriveBay::Scrubbed(uint64_t number, const absl::Status& status) {
  Tier::EraseDone done;
  absl::Status outcome = Named(status);
  {
    MutexLock lock(mutex_);
    erasing_ = false;
    if (in_service_ && number != erases_asked_) return BeginErase();
    if (!in_service_) outcome = WhyAway();
    done = std::exchange(erase_done_, nullptr);
  }
  if (done) done(outcome);
}

void DriveBay::Tick() {
  const absl::Duration patience =
      std::clamp(kTimeoutsPerStep * options_.timeout, kShortestStep, kLongestStep);
  const auto overdue = [patience](absl::string_view what) {
    return absl::DeadlineExceededError(
        absl::StrCat(what, " has made no progress for ", absl::FormatDuration(patience)));
  };
  const bool dispensable = NeighbourIsInService();
  Tier::EraseDone done;
  absl::Status outcome;
  {
    MutexLock lock(mutex_);
    if (probe_waited_) *probe_waited_ += absl::Seconds(1);
    if (probe_waited_ > patience && dispensable) TakeOutOfService(overdue("a probe"));
    if (!erase_done_) return;
    if (in_service_) {
      const uint64_t before = std::exchange(erase_steps_, drive_->erase_steps());
      erase_stalled_ =
          before == erase_steps_ ? erase_stalled_ + absl::Seconds(1) : absl::ZeroDuration();
      if (erase_stalled_ <= patience) return;
    }
    outcome = in_service_ ? Named(overdue("erasing")) : WhyAway();
    done = std::exchange(erase_done_, nullptr);
  }
  done(outcome);
}

bool DriveBay::AfterRenewal(absl::AnyInvocable<void()> then) {
  MutexLock lock(mutex_);
  if (!renewing_ || stopping_) return false;
  waiters_.push_back(std::move(then));
  changed_.SignalAll();
  return true;
}

bool DriveBay::NeighbourIsInService() const {
  return std::ranges::any_of(neighbours_, [](const std::weak_ptr<DriveBay>& neighbour) {
    const std::shared_ptr<DriveBay> bay = neighbour.lock();
    return bay != nullptr && bay->InService() != nullptr;
  });
}

absl::Status DriveBay::Named(const absl::Status& error) const {
  return absl::StrContains(error.message(), folder_) ? error : WithContext(folder_, error);
}

void DriveBay::NoteError(const absl::Status& error) {
  ++errors_;
  last_error_ = Named(error);
}

// The drive stays in service, and counts as unhealthy until a probe succeeds.
void DriveBay::NoteFailing(const absl::Status& error) {
  NoteError(error);
  read_errors_in_a_row_ = write_errors_in_a_row_ = kErrorsToFail;
}

void DriveBay::TakeOutOfService(const absl::Status& cause) {
  if (!std::exchange(in_service_, false)) return;
  if (Named(cause).message() != last_error_.message() || Drive::IsLoss(cause)) {
    NoteError(cause);
    ++own_errors_;
  }
  const absl::Time now = SteadyClock().Now();
  renewing_ = Drive::IsLoss(cause);
  if (renewing_ || now - served_since_ > kServiceToForgive) rest_ = absl::ZeroDuration();
  // Deleted files are not made again at once either, since `rm -r` may still be at work.
  rest_ = std::clamp(2 * rest_, kShortestRest, kLongestRest);
  next_attempt_ = now + rest_;
  changed_.SignalAll();
}

absl::Status DriveBay::WhyAway() const {
  if (stopping_) return absl::CancelledError("the daemon is stopping");
  if (in_service_ || arriving_ != nullptr)
    return Named(absl::UnavailableError("it is just joining"));
  if (!first_outcome_) return Named(absl::UnavailableError("it has hung since start-up"));
  return absl::UnavailableError(last_error_.message());
}

}  // namespace kvloft
