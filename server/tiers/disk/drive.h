// One drive of the disk tier: an arena over a data file. Calls behave as Tier's do.
#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "common/mutex.h"
#include "common/workers.h"
#include "server/arena/arena.h"
#include "server/arena/scrubber.h"
#include "server/tiers/disk/device.h"
#include "server/tiers/tier.h"

namespace kvloft {

class PinHold final : public Hold {
 public:
  explicit PinHold(Pin pin) : pin_(std::move(pin)) {}
  Origin origin() const override { return pin_.chunk().origin; }

 private:
  Pin pin_;
};

class Drive {
 public:
  Drive(ArenaFiles files, uint64_t capacity_pages, Recovered recovered, Policy policy,
        std::unique_ptr<Device> device);
  ~Drive();

  Arena& arena() { return arena_; }
  bool healthy() const;
  std::string Describe() const;

  void Read(const ChunkId& id, absl::Span<const Bytes> pages, Tier::ReadDone done);
  void Write(const ChunkInfo& chunk, uint64_t checksum, std::vector<Bytes> pages,
             Tier::WriteDone done);
  void Scrub(Tier::ScrubDone done) { scrubber_.Scrub(std::move(done)); }

 private:
  using Done = absl::AnyInvocable<void(Pin, absl::Status)>;

  void Move(bool write, Pin pin, absl::Span<const Bytes> pages, Done done);
  absl::StatusOr<std::unique_ptr<Hold>> Commit(Pin pin, uint64_t checksum);
  void Retire(uint32_t slot);
  void ClearRetired();
  void AwaitScribe();
  void NoteOutcome(const absl::Status& status);

  const ArenaFiles files_;
  Mutex mutex_;
  std::vector<uint32_t> retired_slots_ ABSL_GUARDED_BY(mutex_);
  std::atomic<int> errors_in_a_row_ = 0;
  Arena arena_;
  // Makes every write to the table, which keeps a slot's clearing before its next record.
  Workers scribe_{"kvloft-table", 1};
  std::unique_ptr<Device> device_;
  Scrubber scrubber_;
};

}  // namespace kvloft
