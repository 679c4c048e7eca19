// How a tier reports the chunks that enter and leave it.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "server/core/chunk.h"

namespace kvloft {

enum class Change : uint8_t {
  kStored,
  kEvicted,
  kDiscarded,  // Its bytes are wrong, or may be.
  kPurged,
  kExpired,
  // The tier still has the chunk, but has refused a read of it: see Liveness::kClockInDoubt.
  kWithheld,
};

// Called under the tier's lock, which keeps the changes of a chunk in order. So it must be quick,
// and must not call the tier.
using Observer = std::function<void(const ChunkId&, Change)>;

// How far a listing has come: 0 at first, and nothing at its end. A listing names every chunk that
// is held throughout it, and perhaps others that were held for a part of it.
using ListCursor = std::optional<uint64_t>;

}  // namespace kvloft
