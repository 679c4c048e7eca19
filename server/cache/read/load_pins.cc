#include "server/cache/read/load_pins.h"

#include <utility>

namespace kvloft {

LoadPins::LoadPins(Arena& pool, const Retention& retention, const Clock& clock, Lease& lease,
                   absl::Span<const FoundChunk> chunks, uint32_t request)
    : pool_(pool),
      retention_(retention),
      clock_(clock),
      lease_(lease),
      chunks_(chunks),
      request_(request),
      ledger_changes_(retention.ledger_changes()),
      oldest_(lease.chain().stamp()),
      pins_(chunks.size()) {
  if (lease.streams()) return;
  std::vector<ChunkId> ids;
  ids.reserve(chunks.size());
  for (const FoundChunk& found : chunks) {
    if (found.level == kPoolLevel) ids.push_back(lease.chain().ids()[found.index]);
  }
  std::vector<Pin> pinned = pool.TryPinAll(ids);
  pool.RecordLoad(pinned, request);
  for (size_t at = 0, next = 0; at < chunks.size(); ++at) {
    if (chunks[at].level != kPoolLevel) continue;
    const Pin& pin = pins_[at] = std::move(pinned[next++]);
    if (pin && pin.chunk().origin.stored_at_seconds < oldest_.stored_at_seconds) {
      oldest_ = pin.chunk().origin;
    }
  }
}

Pin LoadPins::Take(size_t at, const ChunkId& id) {
  Pin pin = std::move(pins_[at]);
  if (pin && clock_.Now() < expiry_ && retention_.ledger_changes() == ledger_changes_) {
    return pin;
  }
  pin = pool_.Find(id);
  if (pin) {
    RecordLoad(pin);
    return pin;
  }
  // A client that drops a chunk (see NamedPins) must not fail the load of another, which has leased
  // it. A chunk that left the pool because of damage is not trusted.
  pin = lease_.SharePin(chunks_[at]);
  if (!pin || !pin.trusted() || retention_.Judge(pin.chunk().origin) != Liveness::kLive) return {};
  return pin;
}

absl::Time LoadPins::FindExpiry() const {
  const absl::Time now = clock_.Now();  // First, so that a pause makes it earlier.
  return now + retention_.LifeLeft(oldest_);
}

}  // namespace kvloft
