#include "server/tiers/disk/drive.h"

#include <algorithm>

#include "common/log.h"
#include "common/status.h"
#include "server/arena/zeroing.h"

namespace kvloft {
namespace {

constexpr int kErrorsUntilUnhealthy = 3;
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
      requests.push_back({.write = write, .offset_bytes = at, .bytes = bytes});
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
             std::unique_ptr<Device> device)
    : files_(std::move(files)),
      arena_(
          capacity_pages, std::move(recovered), [this](uint32_t slot) { Retire(slot); }, policy),
      device_(std::move(device)),
      scrubber_(arena_, files_,
                {.zero = [this](PageRange range) { return ZeroPages(files_.data.get(), range); },
                 .clear_records = [this] { AwaitScribe(); }}) {
  arena_.NoteUnknownResidue();
}

Drive::~Drive() { scribe_.WaitUntilIdle(); }

bool Drive::healthy() const { return errors_in_a_row_ < kErrorsUntilUnhealthy; }

std::string Drive::Describe() const {
  return absl::StrCat(files_.folder, " (", device_->Describe(), ")");
}

void Drive::Read(const ChunkId& id, absl::Span<const Bytes> pages, Tier::ReadDone done) {
  Pin pin = arena_.Find(id);
  if (!pin || PagesFor(pin.chunk().size_bytes) != PageCount(pages)) {
    scribe_.Post([done = std::move(done), held = static_cast<bool>(pin)]() mutable {
      done(held ? absl::DataLossError("its record has another size") : absl::NotFoundError(""));
    });
    return;
  }
  Move(false, std::move(pin), pages,
       [done = std::move(done)](Pin read, const absl::Status& status) mutable {
         const Label label{read.placement().checksum, read.chunk().origin};
         read = {};
         done(status.ok() ? absl::StatusOr<Label>(label) : status);
       });
}

void Drive::Write(const ChunkInfo& chunk, uint64_t checksum, std::vector<Bytes> pages,
                  Tier::WriteDone done) {
  scribe_.Post([this, chunk, checksum, pages = std::move(pages), done = std::move(done)]() mutable {
    Refusal refusal{};
    Pin pin = arena_.Allocate(chunk, Standing::kProven, &refusal);
    if (!pin && refusal == Refusal::kNotLive) return done(absl::AbortedError("it is not live"));
    if (!pin) return done(absl::ResourceExhaustedError("the drive is full of chunks in use"));
    ClearRetired();
    Move(true, std::move(pin), pages,
         [this, checksum, done = std::move(done)](Pin written, absl::Status status) mutable {
           scribe_.Post([this, checksum, done = std::move(done), written = std::move(written),
                         status = std::move(status)]() mutable {
             if (status.ok()) return done(Commit(std::move(written), checksum));
             written = {};
             // A full file system is a fault of the drive, unlike a full arena.
             done(absl::InternalError(status.message()));
           });
         });
  });
}

void Drive::Move(bool write, Pin pin, absl::Span<const Bytes> pages, Done done) {
  struct Progress {
    Pin pin;
    Done done;
    std::atomic<size_t> left;
    std::atomic<bool> failed;
    absl::Status status;
  };
  std::vector<IoRequest> requests = Split(write, pin.placement(), pages);
  const auto progress = std::make_shared<Progress>();
  progress->pin = std::move(pin);
  progress->done = std::move(done);
  progress->left = requests.size();
  for (IoRequest& request : requests) {
    request.done = [this, progress](absl::Status status) {
      if (!status.ok() && !progress->failed.exchange(true)) progress->status = std::move(status);
      if (--progress->left > 0) return;
      NoteOutcome(progress->status);
      std::exchange(progress->done, nullptr)(std::move(progress->pin), std::move(progress->status));
    };
    device_->Submit(std::move(request));
  }
}

absl::StatusOr<std::unique_ptr<Hold>> Drive::Commit(Pin pin, uint64_t checksum) {
  pin.Seal(checksum);
  if (const absl::Status status = WriteRecords(files_.table.get(), pin.placement()); !status.ok()) {
    NoteOutcome(status);
    return absl::InternalError(status.message());
  }
  arena_.Publish(pin);
  return std::make_unique<PinHold>(std::move(pin));
}

void Drive::Retire(uint32_t slot) {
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
      NoteOutcome(status);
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

void Drive::NoteOutcome(const absl::Status& status) {
  if (status.ok()) {
    if (errors_in_a_row_.exchange(0) >= kErrorsUntilUnhealthy) {
      LogInfo(files_.folder, " works again");
    }
  } else if (healthy() && ++errors_in_a_row_ == kErrorsUntilUnhealthy) {
    LogError(files_.folder, " is failing: ", status.message());
  }
}

}  // namespace kvloft
