#include "server/tiers/disk/drive.h"

#include <algorithm>

#include "common/file_io.h"
#include "common/log.h"
#include "common/status.h"
#include "server/arena/zeroing.h"
#include "server/tiers/disk/checked_read.h"
#include "server/tiers/disk/round_trip.h"

namespace kvloft {
namespace {

// Writes are cut small enough for the device to hold them back while there are reads.
constexpr uint64_t kMaxWriteBytes = kMiB;
constexpr uint64_t kMaxReadBytes = 4 * kMiB;

// One request for each stretch that is contiguous both in the file and in memory.
std::vector<IoRequest> Split(bool write, const Placement& placement,
                             absl::Span<const Bytes> pages) {
  std::vector<IoRequest> requests;
  Bytes memory;
  for (const Extent& extent : placement.extents) {
    const uint64_t end_bytes = (extent.first_page + extent.pages) * kPageBytes;
    for (uint64_t at = extent.first_page * kPageBytes; at < end_bytes;) {
      if (memory.empty()) {
        memory = pages.front();
        pages.remove_prefix(1);
      }
      const Bytes bytes =
          memory.subspan(0, std::min(end_bytes - at, write ? kMaxWriteBytes : kMaxReadBytes));
      requests.push_back({.write = write,
                          .offset_bytes = at,
                          .bytes = bytes,
                          .chunk_bytes = placement.chunk.size_bytes});
      memory.remove_prefix(bytes.size());
      at += bytes.size();
    }
  }
  return requests;
}

uint64_t PageCount(absl::Span<const Bytes> pages) {
  uint64_t size_bytes = 0;
  for (const Bytes& span : pages) size_bytes += span.size();
  return size_bytes / kPageBytes;
}

}  // namespace

Drive::Drive(ArenaFiles files, uint64_t capacity_pages, Recovered recovered, Policy policy,
             std::unique_ptr<Device> device, NewDevice new_device, int checkers)
    : files_(std::move(files)),
      new_device_(std::move(new_device)),
      arena_(
          capacity_pages, std::move(recovered), [this](uint32_t slot) { Retire(slot); }, policy),
      checkers_("kvloft-check", checkers),
      device_(std::move(device)),
      scrubber_(arena_, files_,
                {.zero = [this](PageRange range) { return ZeroPages(files_.data.get(), range); },
                 .clear_records = [this] { AwaitScribe(); }}) {
  arena_.NoteUnknownResidue();
  if (files_.read_only) return;
  // An idle drive is renewed one look after the loss, by when `rm -r` has removed the folder too.
  watch_.emplace([this] {
    if (!gone_ && !files_.Gone()) return;
    scribe_.Post([this] {
      if (gone_) return RenewIfGone().IgnoreError();
      ForgetIfGone();
    });
    AwaitScribe();
  });
}

Drive::~Drive() {
  watch_.reset();
  scribe_.WaitUntilIdle();
}

void Drive::AddTo(TierState& state) const {
  state.Add(arena_.Usage());
  state.healthy = state.healthy && !gone_;
  {
    MutexLock lock(device_mutex_);
    absl::StrAppend(&state.detail, state.detail.empty() ? "" : ", ", files_.folder, " (",
                    device_->Describe(), ")");
  }
  MutexLock lock(mutex_);
  state.io_errors += errors_;
  if (!last_error_.ok()) state.last_error = std::string(last_error_.message());
}

void Drive::Read(const ChunkId& id, absl::Span<const Bytes> pages, Tier::ReadDone done) {
  Pin pin = arena_.Find(id);
  if (!pin || PagesFor(pin.chunk().size_bytes) != PageCount(pages)) {
    scribe_.Post([done = std::move(done), held = static_cast<bool>(pin)]() mutable {
      done(held ? absl::DataLossError("its record has another size") : absl::NotFoundError(""));
    });
    return;
  }
  std::vector<IoRequest> requests = Split(false, pin.placement(), pages);
  std::vector<Bytes> parts(requests.size());
  std::ranges::transform(requests, parts.begin(), &IoRequest::bytes);
  const auto read =
      std::make_shared<CheckedRead>(checkers_, std::move(pin), std::move(parts), std::move(done));
  for (size_t i = 0; i < requests.size(); ++i) {
    requests[i].done = [read, i](const absl::Status& status) { read->Arrived(i, status); };
    Submit(std::move(requests[i]));
  }
}

void Drive::Write(const ChunkInfo& chunk, uint64_t checksum, std::vector<Bytes> pages,
                  Tier::WriteDone done) {
  scribe_.Post([this, chunk, checksum, pages = std::move(pages), done = std::move(done)]() mutable {
    if (const absl::Status status = RenewIfGone(); !status.ok()) return done(status);
    Refusal refusal{};
    ChunkInfo restated = chunk;
    restated.origin = arena_.rules()->FromPool(chunk.origin);
    Pin pin = arena_.Allocate(restated, Standing::kProven, &refusal);
    if (!pin && refusal == Refusal::kNotLive) return done(absl::AbortedError("it is not live"));
    if (!pin) return done(absl::ResourceExhaustedError("the drive is full of chunks in use"));
    ClearRetired();
    WritePages(std::move(pin), pages,
               [this, checksum, losses = losses_, done = std::move(done)](
                   Pin written, absl::Status status) mutable {
                 scribe_.Post([this, checksum, losses, done = std::move(done),
                               written = std::move(written), status = std::move(status)]() mutable {
                   if (losses != losses_) status = absl::InternalError("its files were deleted");
                   if (status.ok()) return done(Commit(std::move(written), checksum));
                   written = {};
                   // A full file system is a fault of the drive, unlike a full arena.
                   done(absl::InternalError(status.message()));
                 });
               });
  });
}

void Drive::WritePages(Pin pin, absl::Span<const Bytes> pages, Done done) {
  struct Progress {
    Pin pin;
    Done done;
    std::atomic<size_t> left;
    std::atomic<bool> failed;
    absl::Status status;
  };
  std::vector<IoRequest> requests = Split(true, pin.placement(), pages);
  const auto progress = std::make_shared<Progress>();
  progress->pin = std::move(pin);
  progress->done = std::move(done);
  progress->left = requests.size();
  for (IoRequest& request : requests) {
    request.done = [progress](absl::Status status) {
      if (!status.ok() && !progress->failed.exchange(true)) progress->status = std::move(status);
      if (--progress->left > 0) return;
      std::exchange(progress->done, nullptr)(std::move(progress->pin), std::move(progress->status));
    };
    Submit(std::move(request));
  }
}

void Drive::Submit(IoRequest request) {
  MutexLock lock(device_mutex_);
  device_->Submit(std::move(request));
}

void Drive::Probe(Tier::ProbeDone done) {
  scribe_.Post([this, done = std::move(done)]() mutable {
    absl::Status status;
    if (!files_.read_only) status = RenewIfGone();
    if (!files_.read_only && status.ok()) status = WriteAndReadBack(files_);
    absl::StatusOr<Mapping> page = Mapping::Anonymous(kPageBytes);
    if (!page.ok()) return done(page.status());
    // The device has threads and a queue of its own, so it must answer too.
    const Bytes bytes = page->bytes();
    Submit({.bytes = bytes,
            .done = [this, status, page = *std::move(page),
                     done = std::move(done)](const absl::Status& read) mutable {
              done(read.ok() || absl::IsDataLoss(read)
                       ? status
                       : absl::InternalError(absl::StrCat(files_.folder, ": ", read.message())));
            }});
  });
}

absl::StatusOr<std::unique_ptr<Hold>> Drive::Commit(Pin pin, uint64_t checksum) {
  pin.Seal(checksum);
  if (const absl::Status status = WriteRecords(files_.table.get(), pin.placement()); !status.ok()) {
    return absl::InternalError(status.message());
  }
  arena_.Publish(pin);
  return std::make_unique<PinHold>(std::move(pin));
}

void Drive::Retire(uint32_t slot) {
  if (files_.read_only || gone_) return;
  MutexLock lock(mutex_);
  if (retired_slots_.empty()) scribe_.Post([this] { ClearRetired(); });
  retired_slots_.push_back(slot);
}

void Drive::ClearRetired() {
  std::vector<uint32_t> slots;
  {
    MutexLock lock(mutex_);
    slots.swap(retired_slots_);
  }
  // A record that stays by mistake fails its checksum once its space is reused.
  for (const uint32_t slot : slots) {
    if (const absl::Status status = ClearRecord(files_.table.get(), slot); !status.ok()) {
      NoteError(WithContext(files_.table_path, status));
    }
  }
}

void Drive::AwaitScribe() {
  Mutex mutex;
  CondVar changed;
  bool reached = false;
  scribe_.Post([&] {
    MutexLock lock(mutex);
    reached = true;
    changed.Signal();
  });
  MutexLock lock(mutex);
  while (!reached) changed.Wait(mutex);
}

void Drive::NoteError(const absl::Status& error) {
  MutexLock lock(mutex_);
  ++errors_;
  last_error_ = error;
}

absl::Status Drive::RenewIfGone() {
  if (!ForgetIfGone()) return absl::OkStatus();
  if (const absl::Status status = Renew(); !status.ok()) {
    NoteError(status);
    return absl::InternalError(status.message());
  }
  gone_ = false;
  scrubber_.StoreLedgerAgain();
  LogInfo(files_.folder, " has new files, and writing resumes");
  return absl::OkStatus();
}

bool Drive::ForgetIfGone() {
  if (gone_) return true;
  if (!files_.Gone()) return false;
  gone_ = true;
  ++losses_;
  const std::string cause = files_.folder + ": its files were deleted or replaced";
  LogError(cause, ", so its chunks are lost");
  NoteError(absl::DataLossError(cause));
  for (ListCursor cursor = 0; cursor;) {
    std::vector<ChunkId> ids;
    cursor = arena_.List(*cursor, ids);
    for (const ChunkId& id : ids) {
      if (const Pin pin = arena_.Find(id)) arena_.Erase(pin);
    }
  }
  return true;
}

absl::Status Drive::Renew() {
  KVLOFT_RETURN_IF_ERROR(files_.Renew());
  KVLOFT_ASSIGN_OR_RETURN(std::unique_ptr<Device> device, new_device_());
  {
    MutexLock lock(device_mutex_);
    device_.swap(device);
  }
  device = nullptr;  // The file system frees the former file only now.
  KVLOFT_ASSIGN_OR_RETURN(const uint64_t room_bytes, files_.RoomBytes());
  if (room_bytes < arena_.capacity_bytes()) {
    return absl::InternalError(absl::StrCat(files_.folder, " has ", FormatSize(room_bytes),
                                            " free, and needs ",
                                            FormatSize(arena_.capacity_bytes())));
  }
  KVLOFT_RETURN_IF_ERROR(Recover(files_, arena_.capacity_bytes() / kPageBytes).status());
  return WithContext(files_.data_path, ReserveSpace(files_.data.get(), 0, arena_.capacity_bytes()));
}

}  // namespace kvloft
