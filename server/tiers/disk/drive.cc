#include "server/tiers/disk/drive.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "common/file_io.h"
#include "common/status.h"
#include "server/arena/erase/zeroing.h"
#include "server/core/chunk.h"
#include "server/tiers/disk/boot_mark.h"
#include "server/tiers/disk/checked_read.h"

namespace kvloft {
namespace {

// Writes are split into small requests, so that a read never waits long behind one.
constexpr uint64_t kMaxWriteBytes = kMiB;
constexpr uint64_t kMaxReadBytes = 4 * kMiB;

constexpr char kProbeFileName[] = "kvloft.probe";

// Returns one request for each range that is contiguous both in the file and in memory, up to the
// limits above.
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

absl::Status LossOfFiles() {
  return absl::FailedPreconditionError("its files were deleted, replaced or unmounted");
}

// Recodes an I/O error so that IsFault is true of it. A full file system becomes OutOfRange,
// because ResourceExhausted means a full arena, which is not a fault.
absl::Status WriteFault(const absl::Status& error) {
  return absl::IsResourceExhausted(error) ? absl::OutOfRangeError(error.message())
                                          : absl::InternalError(error.message());
}

absl::Status WriteAndReadPage(int folder_fd) {
  const UniqueFd file(
      openat(folder_fd, kProbeFileName, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600));
  if (!file.valid()) return ErrnoError("cannot create a file");
  unlinkat(folder_fd, kProbeFileName, 0);
  fcntl(file.get(), F_SETFL, O_DIRECT);  // Where the file system has it.
  KVLOFT_ASSIGN_OR_RETURN(const Mapping memory, Mapping::Anonymous(2 * kPageBytes));
  const Bytes sent = memory.bytes().first(kPageBytes);
  const Bytes back = memory.bytes().last(kPageBytes);
  std::ranges::fill(sent, std::byte{0xA5});
  absl::Status written = WriteAt(file.get(), 0, sent);
  if (absl::IsInvalidArgument(written)) {  // The drive's sectors are larger than a page.
    fcntl(file.get(), F_SETFL, 0);
    written = WriteAt(file.get(), 0, sent);
  }
  KVLOFT_RETURN_IF_ERROR(written);
  KVLOFT_RETURN_IF_ERROR(ReadAt(file.get(), 0, back));
  return std::ranges::equal(sent, back) ? absl::OkStatus()
                                        : absl::InternalError("it returns other bytes than it got");
}

}  // namespace

absl::Status WriteAndReadBack(const ArenaFiles& files) {
  absl::Status status = WithContext(files.folder, WriteAndReadPage(files.lock.get()));
  // Callers give other codes a meaning (see Drive::IsLoss), which an errno must not take on.
  if (status.ok() || absl::IsResourceExhausted(status)) return status;
  return absl::InternalError(status.message());
}

Drive::Drive(ArenaFiles files, uint64_t capacity_pages, Recovered recovered, Policy policy,
             std::unique_ptr<Device> device, int checkers, bool records_are_true)
    : files_(std::move(files)),
      description_(device->Describe()),
      records_are_true_(records_are_true),
      arena_(
          capacity_pages, std::move(recovered), [this](uint32_t slot) { QueueRecordToClear(slot); },
          policy),
      checksum_pool_("kvloft-check", checkers),
      device_(std::move(device)) {
  table_writer_.Post(PreferShortTimeSlices);
  eraser_.emplace(arena_, files_,
                  Eraser::Owner{.zero = [this](PageRange range) { return Erase(range); },
                                .clear_records = [this] { FlushTableWriter(); },
                                .drop_stale_records = [this] { return DropStaleRecords(); }});
  if (records_are_true && !files_.read_only) MarkOpen(files_);
  arena_.MarkAllFreeSpaceDirty();
}

void Drive::Close() {
  if (closing_.exchange(true)) return;
  eraser_.reset();
  table_writer_.WaitUntilIdle();
  device_ = nullptr;
  checksum_pool_.WaitUntilIdle();
  {
    MutexLock lock(mutex_);
    closed_ = true;
  }
  table_writer_.WaitUntilIdle();
  if (records_are_true_ && table_errors().count == 0 && !files_.read_only)
    SyncAndMarkClosed(files_);
  zeroing_file_ = {};
  files_.data = {};
  files_.table = {};
  files_.lock = {};
}

Drive::Errors Drive::table_errors() const {
  MutexLock lock(mutex_);
  return table_errors_;
}

absl::Status Drive::Look() const {
  if (files_.Gone()) return LossOfFiles();
  const int access = files_.read_only ? O_RDONLY : O_RDWR;
  const UniqueFd table(open(files_.table_path.c_str(), access | O_NOFOLLOW | O_CLOEXEC));
  // Other errors, such as a lack of descriptors, say nothing about the drive.
  if (table.valid() || (errno != EIO && errno != EROFS && errno != ENOTCONN)) {
    return absl::OkStatus();
  }
  return absl::InternalError(ErrnoError("cannot open ", files_.table_path).message());
}

absl::Status Drive::RoundTrip() const {
  if (files_.Gone()) return LossOfFiles();
  return files_.read_only ? absl::OkStatus() : WriteAndReadBack(files_);
}

void Drive::Discard(const ChunkId& id) {
  if (const Pin pin = arena_.Find(id)) arena_.Erase(pin);
}

void Drive::Read(const ChunkId& id, absl::Span<const Bytes> pages, Tier::ReadDone done) {
  Pin pin = arena_.Find(id);
  if (!pin || PagesFor(pin.chunk().size_bytes) != PageCount(pages)) {
    table_writer_.Post([done = std::move(done), held = static_cast<bool>(pin)]() mutable {
      done(held ? absl::DataLossError("its record has another size") : absl::NotFoundError(""));
    });
    return;
  }
  std::vector<IoRequest> requests = Split(false, pin.placement(), pages);
  std::vector<Bytes> parts(requests.size());
  std::ranges::transform(requests, parts.begin(), &IoRequest::bytes);
  const auto read = std::make_shared<CheckedRead>(checksum_pool_, std::move(pin), std::move(parts),
                                                  std::move(done));
  for (size_t i = 0; i < requests.size(); ++i) {
    requests[i].done = [read, i](const absl::Status& status) { read->Arrived(i, status); };
    device_->Submit(std::move(requests[i]));
  }
}

void Drive::Write(const ChunkInfo& chunk, std::shared_ptr<WriteSource> source,
                  Tier::WriteDone done) {
  table_writer_.Post([this, chunk, source = std::move(source), done = std::move(done)]() mutable {
    if (files_.Gone()) return done(LossOfFiles());
    if (source->abandoned()) return done(absl::AbortedError("its store has failed"));
    AllocError refusal{};
    ChunkInfo restated = chunk;
    restated.origin = arena_.rules()->FromPool(chunk.origin);
    Pin pin = arena_.Allocate(restated, {}, &refusal);
    if (!pin && refusal == AllocError::kNotLive) return done(absl::AbortedError("it is not live"));
    if (!pin) return done(absl::ResourceExhaustedError("the drive is full of chunks in use"));
    ClearFreedSlots();
    WritePages(
        std::move(pin), *source,
        [this, source, done = std::move(done)](Pin written, absl::Status status) mutable {
          table_writer_.Post([this, source, done = std::move(done), written = std::move(written),
                              status = std::move(status)]() mutable {
            // In two statements, so that a failed write has released its pin before `done` runs.
            auto committed = Commit(std::move(written), *source, status);
            done(std::move(committed));
          });
        });
  });
}

// Submits each request once its bytes are in the source. `done` runs when the source has ended, and
// all that was submitted has too.
void Drive::WritePages(Pin pin, WriteSource& source, Done done) {
  struct Progress {
    void EndOne(absl::Status outcome) {
      if (!outcome.ok() && !failed.exchange(true)) status = std::move(outcome);
      if (--left == 0) std::exchange(done, nullptr)(std::move(pin), std::move(status));
    }

    Pin pin;
    Done done;
    std::atomic<size_t> left = 1;  // The requests under way, and one for the source.
    std::atomic<bool> failed;
    absl::Status status;
  };
  const auto progress = std::make_shared<Progress>();
  progress->pin = std::move(pin);
  progress->done = std::move(done);
  source.Follow([this, progress, requests = Split(true, progress->pin.placement(), source.pages()),
                 next = size_t{0},
                 submitted_bytes = uint64_t{0}](uint64_t filled_bytes, bool last) mutable {
    for (; next < requests.size() && submitted_bytes + requests[next].bytes.size() <= filled_bytes;
         ++next) {
      IoRequest& request = requests[next];
      submitted_bytes += request.bytes.size();
      ++progress->left;
      request.done = [progress](absl::Status status) { progress->EndOne(std::move(status)); };
      device_->Submit(std::move(request));
    }
    if (last) progress->EndOne(absl::OkStatus());
  });
}

void Drive::Probe(Tier::ProbeDone done) {
  table_writer_.Post([this, done = std::move(done)]() mutable {
    const absl::Status status = RoundTrip();
    absl::StatusOr<Mapping> page = Mapping::Anonymous(kPageBytes);
    if (!page.ok()) return done(page.status());
    // The device has threads and a queue of its own, so it must answer too.
    const Bytes bytes = page->bytes();
    device_->Submit(
        {.bytes = bytes,
         .done = [this, status, page = *std::move(page),
                  done = std::move(done)](const absl::Status& read) mutable {
           done(read.ok() || absl::IsDataLoss(read)
                    ? status
                    : absl::InternalError(absl::StrCat(files_.folder, ": ", read.message())));
         }});
  });
}

absl::StatusOr<std::unique_ptr<TierPin>> Drive::Commit(Pin pin, const WriteSource& source,
                                                       const absl::Status& written) {
  // This also waits for the store's thread to leave WritePages' follower, after which the drive may
  // be closed.
  const std::optional<uint64_t> checksum = source.checksum();
  if (!written.ok()) return WriteFault(written);
  if (!checksum) return absl::AbortedError("its store has failed");
  pin.Seal(*checksum);
  if (const absl::Status status = WriteRecords(files_.table.get(), pin.placement()); !status.ok()) {
    return WriteFault(status);
  }
  if (!arena_.Publish(pin) && !arena_.rules()->Live(pin.chunk().origin)) {
    return absl::AbortedError("it was purged or has expired while it was written");
  }
  return std::make_unique<PinHold>(std::move(pin));
}

// The arena calls this, under its lock, for each table slot that it frees.
void Drive::QueueRecordToClear(uint32_t slot) {
  MutexLock lock(mutex_);
  if (files_.read_only || closed_) return;
  if (freed_slots_.empty()) table_writer_.Post([this] { ClearFreedSlots(); });
  freed_slots_.push_back(slot);
}

void Drive::ClearFreedSlots() {
  std::vector<uint32_t> slots;
  {
    MutexLock lock(mutex_);
    slots.swap(freed_slots_);
  }
  // A record that cannot be cleared is never served wrongly, because it fails its checksum once its
  // pages are reused. But a purge must then look for it, so the boot mark is removed.
  for (const uint32_t slot : slots) {
    if (const absl::Status status = ClearRecord(files_.table.get(), slot); !status.ok()) {
      TakeBootMark(files_).IgnoreError();
      MutexLock lock(mutex_);
      table_errors_ = {table_errors_.count + 1, WithContext(files_.table_path, status)};
    }
  }
}

void Drive::FlushTableWriter() {
  Mutex mutex;
  CondVar changed;
  bool reached = false;
  table_writer_.Post([&] {
    MutexLock lock(mutex);
    reached = true;
    changed.Signal();
  });
  MutexLock lock(mutex);
  while (!reached) changed.Wait(mutex);
}

// Erasing uses direct I/O as the chunks do. Otherwise cached zeros could later be written back over
// a new chunk.
absl::Status Drive::OpenZeroingFile() {
  if (zeroing_file_.valid()) return absl::OkStatus();
  if (files_.Gone()) return LossOfFiles();
  KVLOFT_ASSIGN_OR_RETURN(DataFile file, OpenDataFile(files_.data_path));
  if (files_.Gone()) return LossOfFiles();  // The path may have led to somebody else's file.
  zeroing_file_ = std::move(file.fd);
  return absl::OkStatus();
}

// Reads every chunk that has not been verified since the start, and drops those that are damaged.
// Their pages may hold the bytes of a purged chunk, and are erased once they are free.
absl::Status Drive::DropStaleRecords() {
  if (records_are_true_) return absl::OkStatus();
  KVLOFT_RETURN_IF_ERROR(OpenZeroingFile());
  KVLOFT_ASSIGN_OR_RETURN(const Mapping buffer, Mapping::Anonymous(kMaxReadBytes));
  for (ListCursor cursor = 0; cursor;) {
    Pin pin;
    cursor = arena_.PinNextUntrusted(*cursor, pin);
    if (!pin) continue;
    KVLOFT_ASSIGN_OR_RETURN(const bool intact, IsIntact(pin, buffer.bytes()));
    if (intact) {
      pin.Trust();
    } else {
      arena_.Erase(pin);
    }
  }
  FlushTableWriter();  // The dropped records must be cleared before the boot mark is written.
  records_are_true_ = true;
  if (table_errors().count == 0) MarkOpen(files_);
  return absl::OkStatus();
}

absl::StatusOr<bool> Drive::IsIntact(const Pin& pin, Bytes buffer) {
  RunningChecksums checksum;
  checksum.Expect(pin.chunk());
  Bytes part;
  for (const Extent& extent : pin.placement().extents) {
    const uint64_t end_bytes = (extent.first_page + extent.pages) * kPageBytes;
    for (uint64_t at = extent.first_page * kPageBytes; at < end_bytes; at += buffer.size()) {
      if (closing_) return absl::CancelledError("the daemon is stopping");
      part = buffer.subspan(0, end_bytes - at);
      KVLOFT_RETURN_IF_ERROR(WithContext(files_.data_path, ReadAt(zeroing_file_.get(), at, part)));
      checksum.Add(part);
      ++erase_steps_;
    }
  }
  // The rest of the chunk's last page was written as zeros. A torn write can leave a former chunk's
  // bytes there, and the checksum does not cover them.
  const Bytes padding = part.last(-uint64_t{pin.chunk().size_bytes} % kPageBytes);
  return checksum.Of(0) == pin.placement().checksum &&
         std::ranges::all_of(padding, [](std::byte each) { return each == std::byte{0}; });
}

absl::Status Drive::Erase(PageRange range) {
  KVLOFT_RETURN_IF_ERROR(OpenZeroingFile());
  const auto may_continue = [this] {
    ++erase_steps_;
    return !closing_;
  };
  KVLOFT_RETURN_IF_ERROR(OverwriteOnDevice(zeroing_file_.get(), range, may_continue));
  return ZeroPages(files_.data.get(), range);
}

}  // namespace kvloft
