// One open drive of the disk tier: an arena whose chunks lie in a data file, and whose records lie
// in a table file. Its calls behave as those of Tier do, and any thread may make them. A Drive
// lasts from one opening of the files to their closing, and DriveBay decides when those happen.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/mutex.h"
#include "common/thread_pool.h"
#include "server/arena/arena.h"
#include "server/arena/erase/eraser.h"
#include "server/tiers/disk/device.h"
#include "server/tiers/tier.h"

namespace kvloft {

// A TierPin that holds a chunk in a drive's arena.
class PinHold final : public TierPin {
 public:
  explicit PinHold(Pin pin) : pin_(std::move(pin)) {}
  Origin origin() const override { return pin_.OriginForPool(); }

 private:
  Pin pin_;
};

// Checks that a drive takes a write and gives the same bytes back, in a file that is unlinked at
// once. It waits for storage, and returns ResourceExhausted if the file system is full.
absl::Status WriteAndReadBack(const ArenaFiles& files);

class Drive {
 public:
  struct Errors {
    uint64_t count = 0;
    absl::Status last;
  };

  // These classify the error of a write. IsFault is true if the drive is to blame. Two faults have
  // a remedy of their own: IsLoss means that the files were deleted, replaced or unmounted, and
  // IsFull that the file system has no space.
  static bool IsFault(const absl::Status& status) {
    return !status.ok() && !absl::IsAborted(status) && !absl::IsResourceExhausted(status);
  }
  static bool IsLoss(const absl::Status& status) { return absl::IsFailedPrecondition(status); }
  static bool IsFull(const absl::Status& status) { return absl::IsOutOfRange(status); }

  // The drive's threads inherit the caller's CPU affinity. `records_are_true` says that no record
  // names pages that hold another chunk's bytes (see boot_mark.h). If it is false, the first purge
  // reads every adopted chunk to find such records.
  Drive(ArenaFiles files, uint64_t capacity_pages, Recovered recovered, Policy policy,
        std::unique_ptr<Device> device, int checkers, bool records_are_true);
  ~Drive() { Close(); }

  Arena& arena() { return arena_; }
  const std::string& description() const { return description_; }
  // Returns the errors from clearing records, which happens in the background and has no caller to
  // tell.
  Errors table_errors() const;
  // Returns a counter that grows while erasing makes progress.
  uint64_t erase_steps() const { return erase_steps_; }

  void Read(const ChunkId& id, absl::Span<const Bytes> pages, Tier::ReadDone done);
  void Write(const ChunkInfo& chunk, std::shared_ptr<WriteSource> source, Tier::WriteDone done);
  void Discard(const ChunkId& id);
  void EraseDead(Tier::EraseDone done) { eraser_->EraseDead(std::move(done)); }
  PlaceReport Place() const { return eraser_->Report(); }
  void Probe(Tier::ProbeDone done);

  // The calls below wait for storage.
  //
  // Look finds the faults that show without a read or a write: lost files, and a file system that
  // has shut down or become read-only.
  absl::Status Look() const;
  absl::Status RoundTrip() const;
  // Cancels any erasing and closes every file. No other call may be under way, and only the arena
  // may be used afterwards.
  void Close();

 private:
  using Done = absl::AnyInvocable<void(Pin, absl::Status)>;

  void WritePages(Pin pin, WriteSource& source, Done done);
  absl::StatusOr<std::unique_ptr<TierPin>> Commit(Pin pin, const WriteSource& source,
                                                  const absl::Status& written);
  void QueueRecordToClear(uint32_t slot);
  void ClearFreedSlots();
  void FlushTableWriter();
  // These run on the eraser's thread.
  absl::Status OpenZeroingFile();
  absl::Status Erase(PageRange range);
  absl::Status DropStaleRecords();
  absl::StatusOr<bool> IsIntact(const Pin& pin, Bytes buffer);

  ArenaFiles files_;
  const std::string description_;
  mutable Mutex mutex_{LockRank::kQueue};
  std::vector<uint32_t> freed_slots_ ABSL_GUARDED_BY(mutex_);
  Errors table_errors_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  std::atomic<bool> closing_ = false;
  bool records_are_true_;  // Only the eraser's thread uses it until Close.
  std::atomic<uint64_t> erase_steps_ = 0;
  Arena arena_;
  // This one thread makes every write to the table, so a slot is always cleared before its next
  // record is written.
  ThreadPool table_writer_{"kvloft-table", 1};
  ThreadPool checksum_pool_;
  std::unique_ptr<Device> device_;
  UniqueFd zeroing_file_;  // The data file, opened for direct I/O when it is first erased.
  std::optional<Eraser> eraser_;
};

}  // namespace kvloft
