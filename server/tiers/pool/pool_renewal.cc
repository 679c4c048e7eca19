#include "server/tiers/pool/pool_renewal.h"

#include <unistd.h>

#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "common/log.h"
#include "common/status.h"
#include "server/arena/format/purge_file.h"
#include "server/arena/format/recovery.h"

namespace kvloft {
namespace {

constexpr absl::Duration kFolderCheckInterval = absl::Milliseconds(500);
// A slab that is being written gets a few chances, and is then left for the next pass.
constexpr int kTriesPerSlab = 10;
constexpr absl::Duration kPauseBetweenTries = absl::Milliseconds(1);

static_assert(PoolRenewal::kStretchBytes % PoolPages::kSlabBytes == 0);

}  // namespace

void PoolRenewal::SetUnpinning(WhileUnpinned unpinning) {
  MutexLock lock(unpinning_mutex_);
  unpinning_ = std::move(unpinning);
}

void PoolRenewal::Tick(absl::Time now) {
  MutexLock lock(mutex_);
  if (now < next_look_ || check_queued_.exchange(true)) return;
  next_look_ = now + kFolderCheckInterval;
  thread_.Post([this] {
    check_queued_ = false;
    CheckFolder();
  });
}

void PoolRenewal::WithFolder(ThreadPool::Task task) {
  thread_.Post([this, task = std::move(task)]() mutable {
    DetectLoss();
    if (stage_ == Stage::kLost) RenewFolder();
    task();
  });
}

void PoolRenewal::AddTo(TierState& state) const {
  MutexLock lock(mutex_);
  state.healthy = state.healthy && stage_ == Stage::kIntact;
  state.io_errors += losses_;
  state.last_error = last_error_;
}

void PoolRenewal::CheckFolder() {
  // The folder is recreated one check after the loss, so that a running `rm -r` has time to finish.
  if (DetectLoss()) return;
  if (stage_ == Stage::kLost) return RenewFolder();
  if (stage_ == Stage::kMoving) return BeginPass();
  const std::string ledger = absl::StrCat(files_.folder, "/", kPurgeFileName);
  if (!arena_.rules()->purges->empty() && access(ledger.c_str(), F_OK) != 0) {
    eraser_.RewriteLedger();
  }
}

// Returns true if the files are gone and that was not yet known.
bool PoolRenewal::DetectLoss() {
  if (stage_ == Stage::kLost || !files_.Gone()) return false;
  const std::string cause = files_.folder + ": the pool's files were deleted or replaced";
  LogError(cause, "; it goes on serving, and will outlive the daemon again once it has new ones");
  MutexLock lock(mutex_);
  ++losses_;
  last_error_ = cause;
  stage_ = Stage::kLost;
  return true;
}

void PoolRenewal::RenewFolder() {
  if (closing_) return;
  if (const absl::Status status = MakeFiles(); !status.ok()) return RecordError(status);
  stage_ = Stage::kMoving;
  eraser_.RewriteLedger();
  BeginPass();
}

absl::Status PoolRenewal::MakeFiles() {
  table_.Detach();  // On a full file system, this frees the room for the new table's header.
  if (former_lock_ == nullptr) {
    KVLOFT_ASSIGN_OR_RETURN(former_lock_, ShareFd(files_.lock.get()));
  }
  KVLOFT_RETURN_IF_ERROR(files_.Renew());
  KVLOFT_RETURN_IF_ERROR(Recover(files_, arena_.capacity_bytes() / kPageBytes).status());
  KVLOFT_ASSIGN_OR_RETURN(target_, ShareFd(files_.data.get()));
  return absl::OkStatus();
}

void PoolRenewal::BeginPass() {
  if (std::exchange(pass_running_, true)) return;
  thread_.Post([this, target = target_] { MoveFrom(target, 0, absl::OkStatus()); });
}

// Moves one stretch, and queues the move of the next. `skipped` says why an earlier stretch of this
// pass over the memory did not move. If any was skipped, the next check starts another pass.
void PoolRenewal::MoveFrom(const SharedFd& target, uint64_t offset_bytes, absl::Status skipped) {
  if (closing_ || stage_ != Stage::kMoving || target != target_) {
    pass_running_ = false;
    return;
  }
  absl::Status status = MoveStretch(offset_bytes);
  offset_bytes += kStretchBytes;
  if (absl::IsUnavailable(status)) skipped.Update(std::exchange(status, absl::OkStatus()));
  if (status.ok() && offset_bytes < pages_.memory().size()) {
    return thread_.Post(
        [this, target, offset_bytes, skipped] { MoveFrom(target, offset_bytes, skipped); });
  }
  pass_running_ = false;
  status.Update(skipped);
  if (status.ok()) status = WriteTable();
  if (!status.ok()) return RecordError(status);
  former_lock_ = target_ = nullptr;
  last_logged_ = absl::OkStatus();
  stage_ = Stage::kIntact;
  LogInfo(files_.folder, " has new files, and the pool outlives the daemon again");
}

// Returns Unavailable if some of the slabs are busy, and can be moved later.
absl::Status PoolRenewal::MoveStretch(uint64_t offset_bytes) {
  const Bytes stretch = pages_.memory().subspan(offset_bytes, kStretchBytes);
  std::vector<size_t> slabs;
  for (uint64_t at = 0; at < stretch.size(); at += PoolPages::kSlabBytes) {
    const size_t slab = (offset_bytes + at) / PoolPages::kSlabBytes;
    if (!pages_.LiesIn(slab, target_)) slabs.push_back(slab);
  }
  if (slabs.empty()) return absl::OkStatus();
  const auto move = [&] {
    absl::Status skipped;
    for (const size_t slab : slabs) {
      absl::Status status = MoveSlab(slab);
      if (!status.ok() && !absl::IsUnavailable(status)) return status;
      skipped.Update(status);
    }
    return skipped;
  };
  MutexLock lock(unpinning_mutex_);
  return unpinning_ != nullptr ? unpinning_(stretch, move) : move();
}

absl::Status PoolRenewal::MoveSlab(size_t slab) {
  const auto filling = [&] { return arena_.IsFilling(pages_.PagesOf(slab)); };
  for (int tries = 1;; ++tries) {
    absl::Status status = pages_.Move(slab, target_, filling);
    if (!absl::IsUnavailable(status) || tries == kTriesPerSlab) return status;
    absl::SleepFor(kPauseBetweenTries);
  }
}

// Writes the records of all sealed chunks. A chunk that is sealed after Attach writes its own.
absl::Status PoolRenewal::WriteTable() {
  KVLOFT_RETURN_IF_ERROR(table_.Attach(files_, arena_.capacity_bytes() / kPageBytes));
  for (ListCursor cursor = 0; cursor;) {
    std::vector<ChunkId> ids;
    cursor = arena_.List(*cursor, ids);
    for (const ChunkId& id : ids) {
      if (const Pin pin = arena_.Find(id); pin && pin.sealed()) table_.Store(pin.placement());
    }
  }
  return absl::OkStatus();
}

void PoolRenewal::RecordError(const absl::Status& cause) {
  const std::string line = absl::StrCat(
      files_.folder,
      ": the pool's files were deleted or replaced, and it cannot move to new ones yet: ",
      cause.message());
  if (std::exchange(last_logged_, cause) != cause) LogWarning(line);
  MutexLock lock(mutex_);
  last_error_ = line;
}

}  // namespace kvloft
