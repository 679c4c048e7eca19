// One drive of the disk tier: an arena over a data file. Calls behave as Tier's do.
// It lasts from one opening of the files to their closing; DriveBay decides when those are.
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

  // Whether the error of a write is the drive's fault. Two of the faults have a remedy of their
  // own: the files were deleted or replaced, and the file system is full.
  static bool IsFault(const absl::Status& status) {
    return !status.ok() && !absl::IsAborted(status) && !absl::IsResourceExhausted(status);
  }
  static bool IsLoss(const absl::Status& status) { return absl::IsFailedPrecondition(status); }
  static bool IsFull(const absl::Status& status) { return absl::IsOutOfRange(status); }

  // Its threads run where the caller's does. Unless `records_are_true` (see boot_mark.h), its first
  // purge reads the chunks that it has adopted.
  Drive(ArenaFiles files, uint64_t capacity_pages, Recovered recovered, Policy policy,
        std::unique_ptr<Device> device, int checkers, bool records_are_true);
  ~Drive() { Close(); }

  Arena& arena() { return arena_; }
  const std::string& description() const { return description_; }
  // Of clearing records, which no caller waits for.
  Errors table_errors() const;
  // It grows while a scrub makes progress.
  uint64_t erase_steps() const { return erase_steps_; }

  void Read(const ChunkId& id, absl::Span<const Bytes> pages, Tier::ReadDone done);
  void Write(const ChunkInfo& chunk, uint64_t checksum, std::vector<Bytes> pages,
             Tier::WriteDone done);
  void Discard(const ChunkId& id);
  void EraseDead(Tier::EraseDone done) { eraser_->EraseDead(std::move(done)); }
  PlaceReport Place() const { return eraser_->Report(); }
  void Probe(Tier::ProbeDone done);

  // The calls below wait for storage.
  // Finds the faults that show without a read or a write: lost files, and a file system that has
  // shut down or become read-only.
  absl::Status Look() const;
  absl::Status RoundTrip() const;
  // Ends a scrub and closes every file. No other call may be under way, and only the arena may be
  // used afterwards.
  void Close();

 private:
  using Done = absl::AnyInvocable<void(Pin, absl::Status)>;

  void WritePages(Pin pin, absl::Span<const Bytes> pages, Done done);
  absl::StatusOr<std::unique_ptr<TierPin>> Commit(Pin pin, uint64_t checksum);
  void Retire(uint32_t slot);
  void ClearRetired();
  void AwaitScribe();
  // These run on the scrubber's thread.
  absl::Status OpenEraser();
  absl::Status Erase(PageRange range);
  absl::Status DropStaleRecords();
  absl::StatusOr<bool> HoldsItsBytes(const Pin& pin, Bytes buffer);

  ArenaFiles files_;
  const std::string description_;
  mutable Mutex mutex_;
  std::vector<uint32_t> retired_slots_ ABSL_GUARDED_BY(mutex_);
  Errors table_errors_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  std::atomic<bool> closing_ = false;
  bool records_are_true_;  // The scrubber's, while there is one.
  std::atomic<uint64_t> erase_steps_ = 0;
  Arena arena_;
  // Makes every write to the table, which keeps a slot's clearing before its next record.
  ThreadPool scribe_{"kvloft-table", 1};
  ThreadPool checkers_;
  std::unique_ptr<Device> device_;
  UniqueFd zeroing_file_;  // The data file without the page cache, from the first erasure on.
  std::optional<Eraser> eraser_;
};

}  // namespace kvloft
