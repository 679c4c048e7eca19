// Groups the chunks that are written to a shared tier into packs, and writes the packs.
//
// A writer announces a pack before writing it. It then reads every other announcement, evicts until
// all of them fit, and only then writes. Of two writers, the later to announce sees the earlier
// one. So together they stay within the tier's size, and a crash leaves no file unaccounted for.
//
// Any thread may call Write. The other methods are the steps of a write, which the SyncLoop's
// thread calls in each round, in the order in which they are declared.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "common/mutex.h"
#include "server/tiers/shared/context.h"

namespace kvloft {

class PackWriter {
 public:
  explicit PackWriter(SharedTierContext& context) : context_(context) {}

  // Implements Tier::Write. `done` runs once every daemon's next poll will find the chunk.
  void Write(const ChunkInfo& chunk, uint64_t checksum, std::vector<Bytes> pages,
             Tier::WriteDone done);

  // Reports to the catalog the packs whose writes have ended since the last round.
  void CollectWritten();
  // Forms packs from the waiting chunks, and reserves their space in the catalog. Returns false if
  // there are none.
  bool Reserve();
  // Takes the outcome of publishing the catalog's changes, and runs the callbacks of the written
  // packs. After a failure it cancels the new reservations too.
  void OnPublished(const absl::Status& published);
  // Starts to write the reserved packs that now fit, and cancels the others. If `space` is an
  // error, all of them fail with it.
  void StartWrites(const absl::Status& space);
  // Fails the chunks that are in no pack yet.
  void FailWaiting(const absl::Status& why);

  // The outcome of the last pack's write.
  const absl::Status& status() const { return status_; }

 private:
  struct PendingWrite {
    ChunkInfo chunk;
    uint64_t checksum;
    std::vector<Bytes> pages;
    Tier::WriteDone done;
    bool restated = false;  // Its origin has been translated to the tier's ledger.
  };
  // A pack from its forming until its callbacks have run.
  struct Draft {
    std::shared_ptr<PackContents> contents = std::make_shared<PackContents>();
    std::vector<PendingWrite> chunks;
    absl::Status status;
  };

  void WaitForBatch();
  std::optional<PendingWrite> PopWaiting();
  void Requeue(std::vector<PendingWrite> chunks);
  bool FinishWithoutWriting(PendingWrite& waiting, uint64_t share_bytes);
  Draft FormPack(const RetentionRules& rules, uint64_t tier_bytes);
  void Cancel(Draft& draft, bool published);
  absl::Status Put(const Draft& draft);
  void Finish(Draft& draft, const absl::Status& status);

  SharedTierContext& context_;
  std::vector<Draft> reserved_;
  std::vector<Draft> written_unpublished_;
  uint64_t reserved_bytes_ = 0;  // The size of the packs that are reserved or being written.
  absl::Status status_;

  Mutex mutex_{LockRank::kTier};
  std::deque<PendingWrite> waiting_ ABSL_GUARDED_BY(mutex_);
  std::vector<Draft> written_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvloft
