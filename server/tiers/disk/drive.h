// One drive of the disk tier: an arena over a data file. Calls behave as Tier's do.
//
// If its files are deleted while it runs, it forgets its chunks and starts again with new files.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "common/mutex.h"
#include "common/workers.h"
#include "server/arena/arena.h"
#include "server/arena/scrubber.h"
#include "server/tiers/disk/device.h"
#include "server/tiers/disk/folder_watch.h"
#include "server/tiers/tier.h"

namespace kvloft {

class PinHold final : public Hold {
 public:
  explicit PinHold(Pin pin) : pin_(std::move(pin)) {}
  Origin origin() const override { return pin_.OriginForPool(); }

 private:
  Pin pin_;
};

class Drive {
 public:
  using NewDevice = std::function<absl::StatusOr<std::unique_ptr<Device>>()>;

  // Its threads run where the caller's does.
  Drive(ArenaFiles files, uint64_t capacity_pages, Recovered recovered, Policy policy,
        std::unique_ptr<Device> device, NewDevice new_device, int checkers);
  ~Drive();

  Arena& arena() { return arena_; }
  void AddTo(TierState& state) const;

  void Read(const ChunkId& id, absl::Span<const Bytes> pages, Tier::ReadDone done);
  void Write(const ChunkInfo& chunk, uint64_t checksum, std::vector<Bytes> pages,
             Tier::WriteDone done);
  void Scrub(Tier::ScrubDone done) { scrubber_.Scrub(std::move(done)); }
  PlaceReport Place() const { return scrubber_.Report(); }
  void Probe(Tier::ProbeDone done);

 private:
  using Done = absl::AnyInvocable<void(Pin, absl::Status)>;

  void WritePages(Pin pin, absl::Span<const Bytes> pages, Done done);
  absl::StatusOr<std::unique_ptr<Hold>> Commit(Pin pin, uint64_t checksum);
  void Retire(uint32_t slot);
  void ClearRetired();
  void AwaitScribe();
  void Submit(IoRequest request);
  void NoteError(const absl::Status& error);
  // These run on the scribe.
  absl::Status RenewIfGone();
  bool ForgetIfGone();
  absl::Status Renew();

  const ArenaFiles files_;
  const NewDevice new_device_;
  mutable Mutex mutex_;
  std::vector<uint32_t> retired_slots_ ABSL_GUARDED_BY(mutex_);
  uint64_t errors_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status last_error_ ABSL_GUARDED_BY(mutex_);
  std::atomic<bool> gone_ = false;
  uint64_t losses_ = 0;  // How often the files have gone. The scribe's.
  Arena arena_;
  // Makes every write to the table, which keeps a slot's clearing before its next record.
  Workers scribe_{"kvloft-table", 1};
  Workers checkers_;
  mutable Mutex device_mutex_;
  std::unique_ptr<Device> device_ ABSL_GUARDED_BY(device_mutex_);
  Scrubber scrubber_;
  std::optional<FolderWatch> watch_;
};

}  // namespace kvloft
