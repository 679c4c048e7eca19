// Sees the bytes of one batch of a store as the CPU copies them, in order. It checksums the chunks,
// and tells the tiers that follow the copy how far it has come. One thread at a time.
#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/types/span.h"
#include "server/cache/write/reservation.h"
#include "server/core/running_checksums.h"

namespace kvloft {

class CopyWatcher {
 public:
  // The tiers hear of a chunk's progress every `step_bytes`.
  CopyWatcher(absl::Span<Reservation::Slot> slots, uint64_t step_bytes);

  // On the thread that has just copied `bytes`.
  void Add(ConstBytes bytes);
  // Gives each slot its checksum, and lets the tiers commit the chunks. Call it only once the fence
  // has shown that the engine did not take its blocks back during the copy.
  void Finish() const;

 private:
  const absl::Span<Reservation::Slot> slots_;
  const uint64_t step_bytes_;
  RunningChecksums checksums_;
  size_t current_ = 0;         // The slot that is being filled.
  uint64_t filled_bytes_ = 0;  // Of that slot.
  uint64_t told_bytes_ = 0;
};

}  // namespace kvloft
