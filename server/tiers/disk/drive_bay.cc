// The part of DriveBay that never waits: it passes calls to the drive, and judges the drive's
// health by their results. The supervisor thread is in drive_supervisor.cc.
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
// One step of erasing, or a probe, makes several calls in turn, so it gets several timeouts.
constexpr int kTimeoutsPerStep = 4;
constexpr absl::Duration kMinStepTimeout = absl::Seconds(4);
constexpr absl::Duration kMaxStepTimeout = absl::Minutes(1);
// Reopening backs off exponentially while a drive keeps failing soon after it has rejoined.
constexpr absl::Duration kMinBackoff = absl::Seconds(1);
constexpr absl::Duration kMaxBackoff = absl::Seconds(16);
constexpr absl::Duration kBackoffResetAfter = absl::Seconds(30);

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

// A drive that opened just before the first SetRules is in service, but may be missing from the
// list of places in those rules. It must not serve until it is listed, since a purge may be waiting
// for it.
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
  report.reachable = in_service_ || joining_ != nullptr;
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
  const absl::Status error = !in_service_       ? WhyOutOfService()
                             : last_error_.ok() ? table.last
                                                : last_error_;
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
  if (joining_ == nullptr) return;
  joining_->arena().SetRules(*rules_);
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
      id, pages, [this, id, done = std::move(done)](absl::StatusOr<ReadResult> result) mutable {
        const bool answered =
            result.ok() || absl::IsNotFound(result.status()) || absl::IsDataLoss(result.status());
        EndCall(id, false, answered ? absl::OkStatus() : result.status());
        if (!answered) {
          // Aborted does not count towards the tier's breaker.
          const absl::Status error = WithFolder(result.status());
          result = NeighbourIsInService() ? absl::AbortedError(error.message()) : error;
        }
        done(std::move(result));
      });
  return true;
}

bool DriveBay::Write(const ChunkInfo& chunk, std::shared_ptr<WriteSource> source,
                     Tier::WriteDone& done) {
  const std::shared_ptr<Drive> drive = BeginCall(chunk.id);
  if (drive == nullptr) return false;
  drive->Write(chunk, std::move(source),
               [this, id = chunk.id,
                done = std::move(done)](absl::StatusOr<std::unique_ptr<TierPin>> pin) mutable {
                 const bool failed = Drive::IsFault(pin.status());
                 const bool serves = EndCall(id, true, failed ? pin.status() : absl::OkStatus());
                 if (failed) pin = WithFolder(pin.status());
                 if (pin.ok() && !serves) pin = WithFolder(absl::InternalError("it has failed"));
                 done(std::move(pin));
               });
  return true;
}

// Returns null unless the drive serves. Otherwise the drive stays open until the matching EndCall.
std::shared_ptr<Drive> DriveBay::BeginCall(const ChunkId& id) {
  MutexLock lock(mutex_);
  if (!Serves()) return nullptr;
  ++calls_[id];
  return drive_;
}

// Returns whether the drive is still in service.
bool DriveBay::EndCall(const ChunkId& id, bool write, const absl::Status& status) {
  const bool has_neighbour = !status.ok() && NeighbourIsInService();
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
    RecordError(status);
    if (write && Drive::IsFull(status)) {
      full_ = true;
    } else if (++in_a_row >= kErrorsToFail && has_neighbour) {
      TakeOutOfService(absl::InternalError(status.message()));
    }
  }
  return in_service_;
}

bool DriveBay::BlameFor(const ChunkId& id) {
  const bool has_neighbour = NeighbourIsInService();
  MutexLock lock(mutex_);
  if (!calls_.contains(id)) return false;
  if (!in_service_) return true;
  const absl::Status cause = absl::DeadlineExceededError("a read or a write has had no answer");
  if (has_neighbour) {
    TakeOutOfService(cause);
  } else if (std::max(read_errors_in_a_row_, write_errors_in_a_row_) < kErrorsToFail) {
    MarkFailing(cause);  // The guard asks again and again about the same call.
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
    refusal = in_service_ ? WithFolder(absl::UnavailableError("a probe has had no answer"))
                          : WhyOutOfService();
  }
  done(refusal);
}

void DriveBay::Probed(const absl::Status& status) {
  const bool has_neighbour = NeighbourIsInService();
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
  const bool must_close = Drive::IsLoss(status) || now - *probes_fail_since_ >= kLastDriveGrace;
  has_neighbour || must_close ? TakeOutOfService(status) : MarkFailing(status);
}

void DriveBay::EraseDead(Tier::EraseDone done) {
  absl::Status refusal;
  {
    MutexLock lock(mutex_);
    if (Serves() || (joining_ != nullptr && !stopping_)) {
      erase_done_ = std::move(done);
      erase_stalled_ = absl::ZeroDuration();
      if (in_service_) BeginErase();  // Otherwise PutInService does.
      return;
    }
    const bool retired =
        rules_ != nullptr && rules_->places != nullptr && rules_->places->IsRetired(folder_);
    if (!retired) refusal = WhyOutOfService();
  }
  done(refusal);
}

// Only one erasure runs at a time, so that none pile up behind one that hangs. If more were
// requested meanwhile, EraseEnded starts one for all of them.
void DriveBay::BeginErase() {
  ++erases_asked_;
  if (std::exchange(erasing_, true)) return;
  drive_->EraseDead(
      [this, number = erases_asked_](const absl::Status& status) { EraseEnded(number, status); });
}

void DriveBay::EraseEnded(uint64_t number, const absl::Status& status) {
  Tier::EraseDone done;
  absl::Status outcome = WithFolder(status);
  {
    MutexLock lock(mutex_);
    erasing_ = false;
    if (in_service_ && number != erases_asked_) return BeginErase();
    if (!in_service_) outcome = WhyOutOfService();
    done = std::exchange(erase_done_, nullptr);
  }
  if (done) done(outcome);
}

void DriveBay::Tick() {
  const absl::Duration timeout =
      std::clamp(kTimeoutsPerStep * options_.timeout, kMinStepTimeout, kMaxStepTimeout);
  const auto overdue = [timeout](absl::string_view what) {
    return absl::DeadlineExceededError(
        absl::StrCat(what, " has made no progress for ", absl::FormatDuration(timeout)));
  };
  const bool has_neighbour = NeighbourIsInService();
  Tier::EraseDone done;
  absl::Status outcome;
  {
    MutexLock lock(mutex_);
    if (probe_waited_) *probe_waited_ += absl::Seconds(1);
    if (probe_waited_ > timeout && has_neighbour) TakeOutOfService(overdue("a probe"));
    if (!erase_done_) return;
    if (in_service_ || joining_ != nullptr) {
      const uint64_t before = std::exchange(erase_steps_, in_service_ ? drive_->erase_steps() : 0);
      erase_stalled_ =
          before == erase_steps_ ? erase_stalled_ + absl::Seconds(1) : absl::ZeroDuration();
      if (erase_stalled_ <= timeout) return;
    }
    outcome = in_service_ ? WithFolder(overdue("erasing")) : WhyOutOfService();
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

absl::Status DriveBay::WithFolder(const absl::Status& error) const {
  return absl::StrContains(error.message(), folder_) ? error : WithContext(folder_, error);
}

void DriveBay::RecordError(const absl::Status& error) {
  ++errors_;
  last_error_ = WithFolder(error);
}

// The drive stays in service, and counts as unhealthy until a probe succeeds.
void DriveBay::MarkFailing(const absl::Status& error) {
  RecordError(error);
  read_errors_in_a_row_ = write_errors_in_a_row_ = kErrorsToFail;
}

void DriveBay::TakeOutOfService(const absl::Status& cause) {
  if (!std::exchange(in_service_, false)) return;
  if (WithFolder(cause).message() != last_error_.message() || Drive::IsLoss(cause)) {
    RecordError(cause);
    ++own_errors_;
  }
  const absl::Time now = SteadyClock().Now();
  renewing_ = Drive::IsLoss(cause);
  if (renewing_ || now - served_since_ > kBackoffResetAfter) backoff_ = absl::ZeroDuration();
  // Even deleted files are recreated only after a pause, since `rm -r` may still be running.
  backoff_ = std::clamp(2 * backoff_, kMinBackoff, kMaxBackoff);
  next_attempt_ = now + backoff_;
  changed_.SignalAll();
}

absl::Status DriveBay::WhyOutOfService() const {
  if (stopping_) return absl::CancelledError("the daemon is stopping");
  if (in_service_ || joining_ != nullptr)
    return WithFolder(absl::UnavailableError("it is just joining"));
  if (!first_outcome_) return WithFolder(absl::UnavailableError("it has hung since start-up"));
  return absl::UnavailableError(last_error_.message());
}

}  // namespace kvloft
