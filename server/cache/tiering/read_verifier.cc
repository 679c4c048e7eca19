#include "server/cache/tiering/read_verifier.h"

namespace kvloft {
namespace {

bool Intact(const ChunkInfo& chunk, absl::Span<const Bytes> pages, const ReadResult& result) {
  return result.verified_bytes == chunk.size_bytes || result.checksum == Checksum(chunk, pages);
}

}  // namespace

std::optional<Miss> ReadVerifier::VerifyTierRead(Level level, const ChunkInfo& chunk,
                                                 absl::Span<const Bytes> pages,
                                                 const absl::StatusOr<ReadResult>& result) {
  TierCounters& counters = tiers_.counters(level);
  if (result.ok()) counters.read_bytes += chunk.size_bytes;
  if (result.ok() && Intact(chunk, pages, *result)) return std::nullopt;
  // A damaged copy must be dropped. Otherwise lookups would go on finding it, and stores would skip
  // it.
  if (result.ok() || absl::IsDataLoss(result.status())) {
    ++counters.checksum_failures;
    tiers_.tier(level).Discard(chunk.id);
    return Miss::kDamaged;
  }
  if (absl::IsDeadlineExceeded(result.status())) return Miss::kTierDown;
  if (absl::IsNotFound(result.status())) return Miss::kEvicted;
  ++counters.io_errors;
  // The error may be transient, so the copy stays until a store brings a replacement.
  suspects_.Add(chunk.id);
  return Miss::kIoError;
}

void ReadVerifier::DropFromPool(const Pin& pin) {
  pin.Distrust();  // Loads that have already pinned it must not use it.
  if (!tiers_.pool().arena().Erase(pin)) return;
  ++tiers_.counters(kPoolLevel).checksum_failures;
  if (tiers_.FindBelowPool(pin.chunk().id) == tiers_.end_level()) {
    accesses_.RecordDamaged(pin.chunk());
  }
  patrol_queue_.AddDropped(pin.chunk());
}

}  // namespace kvloft
