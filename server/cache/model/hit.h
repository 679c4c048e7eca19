// What a lookup has found of a chain. Positions count chunks from the start of the prompt, and a
// "boundary" is a position at which an engine could resume.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "server/arena/arena.h"
#include "server/cache/model/level.h"
#include "server/tiers/tier.h"

namespace kvloft {

struct FoundChunk {
  uint32_t index = 0;  // In the chain.
  Level level = kPoolLevel;
  // One of these two prevents its eviction: in the pool, or in a secondary tier.
  Pin pin;
  std::unique_ptr<TierPin> tier_pin;
};

// For a model with one group and no window, the four ends differ only if a tier is too slow.
struct Hit {
  // The boundary that is best to restore. This is the hit that the client is told of.
  uint32_t end = 0;
  // The furthest boundary at which every group has what it needs.
  uint32_t held_end = 0;
  // The furthest position that any one group reaches.
  uint32_t partial_end = 0;
  // The position that all groups without a window reach, or `end` if every group has a window.
  uint32_t reach = 0;
  // False if the pool has every chunk that was found.
  bool below_pool = false;
  // Whether the hit is so large that it must stream through the pool. It then pins the tiers'
  // copies in place of the pool's, which leaves the pool room for the reads.
  bool streams = false;
  // The chunks that take an engine from the lookup's start to `end`, head first.
  std::vector<FoundChunk> chunks;
  // A few chunks beyond `end`, which are read only to measure a slow tier again.
  std::vector<ChunkInfo> probes;
};

}  // namespace kvloft
