// One store, which one or more ranks each fill a slice of. It is published when every slice has
// been copied, and given up as soon as one has not. Any thread may call it.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "common/mutex.h"
#include "server/cache/write/reservation.h"

namespace kvloft {

class Store {
 public:
  Store(Hierarchy& hierarchy, std::shared_ptr<const Chain> chain, const EngineBlocks& some_slice,
        uint32_t slices);

  uint32_t slices() const { return slices_; }

  // Admits a slice, also that of the constructor. Returns the room to fill, or null if the store
  // has been given up. A slice that does not fit the others is an error, and gives the store up.
  absl::StatusOr<std::shared_ptr<Reservation>> Join(const Chain& chain, const EngineBlocks& blocks,
                                                    uint32_t slices);
  // A slice that joined has been copied, or has failed. Returns its answer and, to the last slice
  // of a sound store, the reservation to publish.
  TransferResult EndSlice(std::optional<StoreDrop> failure,
                          std::shared_ptr<Reservation>& to_publish);

  // Frees the room once the copies under way have ended.
  void GiveUp(StoreDrop reason);
  // Gives it up if its room must be erased.
  void GiveWayToPurge();
  // Whether a rank that has joined is gone.
  bool Orphaned() const;
  bool holds_room() const;

 private:
  absl::Status CheckFit(const Chain& chain, const EngineBlocks& blocks, uint32_t slices) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void GiveUpLocked(StoreDrop reason) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Hierarchy& hierarchy_;
  const std::shared_ptr<const Chain> chain_;
  const uint32_t slices_;
  const std::vector<bool> offered_;  // By index in the chain.

  mutable Mutex mutex_;
  std::shared_ptr<Reservation> reservation_ ABSL_GUARDED_BY(mutex_);
  TransferResult result_ ABSL_GUARDED_BY(mutex_) = {.reason = NameOf(StoreDrop::kIncomplete)};
  std::vector<std::shared_ptr<const std::vector<Layout>>> joined_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::shared_ptr<Attachment>> ranks_ ABSL_GUARDED_BY(mutex_);
  bool given_up_ ABSL_GUARDED_BY(mutex_) = false;
  uint32_t ended_slices_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace kvloft
