// One store. A model on several GPUs has one rank for each, and each rank copies its own slice of
// every chunk. The store is published when every slice has been copied, and aborted as soon as one
// fails. Any thread may call it.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "common/mutex.h"
#include "server/cache/write/reservation.h"

namespace kvloft {

class Store {
 public:
  Store(const Reservation::Dependencies& cache, std::shared_ptr<const Chain> chain,
        const EngineBlocks& some_slice, uint32_t slices, Reservation::Terms terms);

  uint32_t slices() const { return slices_; }

  // Every slice calls this, also the one given to the constructor. The first makes the reservation.
  // Returns it, or null if the store has been aborted. A slice that does not fit the others is an
  // error, and aborts the store.
  absl::StatusOr<std::shared_ptr<Reservation>> Join(const Chain& chain, const EngineBlocks& blocks,
                                                    uint32_t slices);
  // A slice that joined has been copied, or has failed. Returns its answer and, if it is the last
  // and none has failed, the reservation to publish.
  TransferResult EndSlice(std::optional<StoreDrop> failure,
                          std::shared_ptr<Reservation>& to_publish);

  // Frees the reservation once the copies under way have ended.
  void Abort(StoreDrop reason);
  // See Reservation::BlocksPurge.
  void AbortIfItBlocksPurge();
  // Whether a rank that has joined is gone.
  bool Orphaned() const;
  bool has_reservation() const;

 private:
  absl::Status CheckFit(const Chain& chain, const EngineBlocks& blocks, uint32_t slices) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void AbortLocked(StoreDrop reason) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Reservation::Dependencies& cache_;
  const std::shared_ptr<const Chain> chain_;
  const uint32_t slices_;
  const std::vector<bool> with_blocks_;  // By index in the chain.
  const Reservation::Terms terms_;

  mutable Mutex mutex_{LockRank::kStore};
  std::shared_ptr<Reservation> reservation_ ABSL_GUARDED_BY(mutex_);
  TransferResult result_ ABSL_GUARDED_BY(mutex_) = {.reason = NameOf(StoreDrop::kIncomplete)};
  std::vector<std::shared_ptr<const std::vector<Layout>>> joined_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::shared_ptr<Attachment>> ranks_ ABSL_GUARDED_BY(mutex_);
  bool aborted_ ABSL_GUARDED_BY(mutex_) = false;
  uint32_t ended_slices_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace kvloft
