// One chunk in an arena. Private to Arena and its parts.
#pragma once

#include <atomic>
#include <cstdint>

#include "server/arena/format/table.h"
#include "server/policy/eviction_order.h"
#include "server/policy/lru.h"

namespace kvloft {

// Its size is in pages.
struct ArenaEntry : EvictionNode {
  enum class Stage : uint8_t { kFilling, kPublished, kWithdrawn };

  const ChunkId& id() const { return placement.chunk.id; }
  bool published() const { return stage == Stage::kPublished; }
  bool IsPublishedAs(const ChunkId& other) const { return published() && id() == other; }

  Placement placement;
  std::atomic<bool> sealed = false;
  std::atomic<bool> trusted = true;
  // The rest is under the arena's lock.
  Stage stage = Stage::kFilling;
  // Its pages may hold purged bytes: its own, or a former chunk's that it has yet to overwrite.
  bool tainted = false;
  uint32_t number = 0;  // In the EntryIndex.
  uint32_t occupant = 0;
  std::atomic<uint32_t> pins = 0;  // Any but the last may go without the lock.
  uint32_t last_request = 0;
  LruLink<ArenaEntry> probation_rank;
};

}  // namespace kvloft
