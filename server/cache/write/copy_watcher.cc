#include "server/cache/write/copy_watcher.h"

#include "common/streaming_copy.h"

namespace kvloft {

CopyWatcher::CopyWatcher(absl::Span<Reservation::Slot> slots, uint64_t step_bytes)
    : slots_(slots), step_bytes_(step_bytes) {
  for (const Reservation::Slot& slot : slots_) checksums_.Expect(slot.pin.chunk());
}

void CopyWatcher::Add(ConstBytes bytes) {
  checksums_.Add(bytes);
  if (slots_.front().source == nullptr) return;
  filled_bytes_ += bytes.size();
  for (; current_ + 1 < slots_.size() && filled_bytes_ >= slots_[current_].pin.chunk().size_bytes;
       ++current_) {
    filled_bytes_ -= slots_[current_].pin.chunk().size_bytes;
    told_bytes_ = 0;
  }
  if (filled_bytes_ - told_bytes_ < step_bytes_) return;
  FinishStreamingCopies();
  slots_[current_].source->Advance(told_bytes_ = filled_bytes_);
}

void CopyWatcher::Finish() const {
  for (size_t i = 0; i < slots_.size(); ++i) {
    Reservation::Slot& slot = slots_[i];
    slot.checksum = checksums_.Of(i);
    if (slot.source != nullptr) slot.source->Complete(slot.checksum.value());
  }
}

}  // namespace kvloft
