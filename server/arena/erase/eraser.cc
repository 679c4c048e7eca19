#include "server/arena/erase/eraser.h"

#include <unistd.h>

#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "common/status.h"
#include "server/arena/format/purge_file.h"

namespace kvloft {
namespace {

// How long a purge waits for transfers that still pin pages with purged bytes.
constexpr absl::Duration kPinnedPagesTimeout = absl::Seconds(30);
constexpr absl::Duration kPinnedPagesPollInterval = absl::Milliseconds(2);
// The arena's lock is not fair, so without a pause lookups might wait for all the steps.
constexpr absl::Duration kPauseBetweenSteps = absl::Microseconds(20);

}  // namespace

Eraser::Eraser(Arena& arena, const ArenaFiles& files, Owner owner)
    : arena_(arena),
      files_(files),
      owner_(std::move(owner)),
      stored_places_(arena.place().places),
      stored_purges_(arena.place().purges) {}

Eraser::~Eraser() { stopping_ = true; }

void Eraser::EraseDead(absl::AnyInvocable<void(absl::Status)> done) {
  thread_.Post([this, done = std::move(done)]() mutable { done(Run()); });
}

void Eraser::RewriteLedger() {
  thread_.Post([this] {
    stored_places_ = nullptr;
    StorePlaces().IgnoreError();  // The next EraseDead tries again.
    // If this write fails, the chunks are newer than their folder's ledger, and are misses after a
    // restart.
    stored_purges_ = arena_.rules()->purges;
    if (stored_purges_->empty() || !WritePurges(files_, *stored_purges_).ok()) {
      stored_purges_ = std::make_shared<PurgeLedger>();
    }
  });
}

PlaceReport Eraser::Report() const {
  PlaceReport report = arena_.place();
  const std::shared_ptr<const PlaceList> latest = arena_.rules()->places;
  MutexLock lock(mutex_);
  report.storing_places = !files_.read_only && latest != tried_places_;
  return report;
}

absl::Status Eraser::StorePlaces() {
  const std::shared_ptr<const PlaceList> places = arena_.rules()->places;
  if (places == nullptr) return absl::OkStatus();
  absl::Status status;
  if (stored_places_ != places && (stored_places_ == nullptr || *stored_places_ != *places)) {
    status = WritePlaces(files_, arena_.place().ids.front(), *places);
  }
  if (status.ok()) stored_places_ = places;
  MutexLock lock(mutex_);
  tried_places_ = places;
  return status;
}

absl::Status Eraser::Run() {
  const std::shared_ptr<const RetentionRules> rules = arena_.rules();
  if (files_.read_only) {
    if (*rules->purges == *stored_purges_) return absl::OkStatus();
    return absl::FailedPreconditionError(absl::StrCat(
        files_.folder, " is read-only, so what is purged is only hidden there; to erase it, start ",
        "once without read-only"));
  }
  const bool purging = *rules->purges != *erased_purges_;
  // Erasing goes ahead even if the file system is too full to write these files.
  absl::Status status = StorePlaces();
  if (*rules->purges != *stored_purges_) {
    const absl::Status written = WritePurges(files_, *rules->purges);
    if (written.ok()) stored_purges_ = rules->purges;
    status.Update(written);
  }
  if (!purging && !rules->Expires()) return status;
  if (purging || arena_.MayHoldExpired()) {
    for (ListCursor cursor = 0; (cursor = arena_.WithdrawDead(*cursor));)
      absl::SleepFor(kPauseBetweenSteps);
  }
  if (purging && owner_.drop_stale_records) status.Update(owner_.drop_stale_records());
  arena_.MarkForErase(purging);
  unsynced_ = unsynced_ || purging;
  status.Update(WithContext(files_.data_path, EraseDirtyRegions(purging)));
  status.Update(Sync());
  if (status.ok()) erased_purges_ = rules->purges;
  return status;
}

// Only a purge waits for pinned pages. Expired chunks that are pinned are left to a later run.
absl::Status Eraser::EraseDirtyRegions(bool purging) {
  for (absl::Duration waited; waited < kPinnedPagesTimeout;) {
    if (stopping_) return absl::CancelledError("the daemon is stopping");
    // Erasing may take long, and a newly met place must be stored without waiting for it.
    if (Report().storing_places) StorePlaces().IgnoreError();
    const std::vector<PageRange> ranges = arena_.TakeRangesToErase();
    // Records are cleared first, or a crash would leave records of zeroed pages, which count as
    // damage.
    if (!ranges.empty() && owner_.clear_records) owner_.clear_records();
    absl::Status status;
    for (const PageRange& range : ranges) status.Update(owner_.zero(range));
    arena_.ReturnErasedRanges(ranges, status.ok());
    KVLOFT_RETURN_IF_ERROR(status);
    unsynced_ = unsynced_ || !ranges.empty();
    const Arena::PendingErase pending_erase = arena_.pending_erase();
    if (pending_erase.in_free_space) continue;
    if (!purging || !pending_erase.under_pins) return absl::OkStatus();
    absl::SleepFor(kPinnedPagesPollInterval);
    waited += kPinnedPagesPollInterval;
  }
  return absl::DeadlineExceededError("a transfer that does not end still uses some of the bytes");
}

absl::Status Eraser::Sync() {
  if (!unsynced_) return absl::OkStatus();
  if (owner_.clear_records) owner_.clear_records();
  if (fdatasync(files_.data.get()) != 0) return ErrnoError("cannot sync ", files_.data_path);
  if (fdatasync(files_.table.get()) != 0) return ErrnoError("cannot sync ", files_.table_path);
  unsynced_ = false;
  return absl::OkStatus();
}

}  // namespace kvloft
