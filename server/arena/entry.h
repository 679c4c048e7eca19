// An arena's record of one chunk. It is private to Arena and its parts, and arena.h describes its
// life.
#pragma once

#include <atomic>
#include <cstdint>

#include "server/arena/format/table.h"
#include "server/policy/eviction_order.h"
#include "server/policy/lru.h"

namespace kvloft {

// The number that the pool gives an engine's own cache.
using Holder = uint16_t;
inline constexpr Holder kNoHolder = 0;

enum class Holding : uint8_t {
  kNone,
  kHeld,    // One engine has the chunk too, so this copy is evicted first.
  kShared,  // Others want it as well, so this copy stays whoever holds the chunk.
};

// The inherited `size` is in pages.
struct ArenaEntry : EvictionNode {
  enum class Stage : uint8_t { kFilling, kPublished, kWithdrawn };

  const ChunkId& id() const { return placement.chunk.id; }
  bool published() const { return stage == Stage::kPublished; }
  bool IsPublishedAs(const ChunkId& other) const { return published() && id() == other; }

  Placement placement;
  std::atomic<bool> sealed = false;
  std::atomic<bool> trusted = true;
  // The arena's lock guards the rest.
  Stage stage = Stage::kFilling;
  // Its pages may hold purged bytes: its own, or a former chunk's that it has yet to overwrite.
  bool needs_erase = false;
  Holding holding = Holding::kNone;
  Holder holder = kNoHolder;       // The latest one, also after its offer.
  uint32_t number = 0;             // Its index in the EntryIndex.
  uint32_t tenant_number = 0;      // Its tenant's index in the TenantLedger.
  std::atomic<uint32_t> pins = 0;  // Any but the last is released without the lock.
  uint32_t last_request = 0;       // The last request that loaded it.
  // For its tenant's list of held chunks if it is held, and else for the list of probation.
  LruLink<ArenaEntry> list_link;
};

}  // namespace kvloft
