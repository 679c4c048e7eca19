#include "server/cache/tiering/verify_read.h"

namespace kvloft {
namespace {

bool Intact(const ChunkInfo& chunk, absl::Span<const Bytes> pages, const ReadResult& label) {
  return label.verified_bytes == chunk.size_bytes || label.checksum == Checksum(chunk, pages);
}

}  // namespace

std::optional<Miss> JudgeRead(Hierarchy& hierarchy, Level level, const ChunkInfo& chunk,
                              absl::Span<const Bytes> pages,
                              const absl::StatusOr<ReadResult>& label) {
  TierCounters& counters = hierarchy.counters[level];
  if (label.ok()) counters.read_bytes += chunk.size_bytes;
  if (label.ok() && Intact(chunk, pages, *label)) return std::nullopt;
  // A bad copy must go, or it would go on being found and no store would replace it.
  if (label.ok() || absl::IsDataLoss(label.status())) {
    ++counters.checksum_failures;
    hierarchy.tier(level).Discard(chunk.id);
    return Miss::kDamaged;
  }
  if (absl::IsDeadlineExceeded(label.status())) return Miss::kTierDown;
  if (absl::IsNotFound(label.status())) return Miss::kEvicted;
  ++counters.io_errors;
  hierarchy.suspects.Add(chunk.id);  // The error may pass, so it stays until a store offers it.
  return Miss::kIoError;
}

void DropDamaged(Hierarchy& hierarchy, const Pin& pin) {
  pin.Distrust();  // For the loads that have pinned it already.
  if (!hierarchy.pool.arena().Erase(pin)) return;
  ++hierarchy.counters[kPoolLevel].checksum_failures;
  if (hierarchy.FindBelowPool(pin.chunk().id) == hierarchy.end_level()) {
    hierarchy.access_tracker.NoteDamaged(pin.chunk());
  }
  hierarchy.patrol_queue.AddDropped(pin.chunk());
}

}  // namespace kvloft
