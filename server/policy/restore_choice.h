// Chooses how much of a hit to restore, by comparing the time to read it with the time to recompute
// it. The engine computes the rest after the load has ended. Any thread may call it.
#pragma once

#include <cstdint>

#include "absl/types/span.h"
#include "server/policy/prefill_cost.h"
#include "server/policy/read_meter.h"

namespace kvloft {

// A chunk of a hit that the pool lacks. Chunks in the pool count as free to load.
struct ChunkToRead {
  uint32_t position = 0;
  // The attention window of its group, or 0 for full attention.
  uint32_t window_chunks = 0;
  uint32_t tier = 0;
  uint64_t size_bytes = 0;
  // Whether its tier's `queued_bytes` include it already.
  bool queued = false;
};

struct TierToRead {
  ReadSpeed speed;
  // These limit how much one load reads from the tier at a time.
  uint64_t window_bytes = 0;
  uint64_t window_chunks = 0;
};

struct RestoreOffer {
  uint32_t start = 0;
  uint32_t chunk_tokens = 0;
  // The positions, ascending, at which every group has the chunks that it needs to resume.
  absl::Span<const uint32_t> boundaries;
  // They are in the order of their positions.
  absl::Span<const ChunkToRead> chunks;
  absl::Span<const TierToRead> tiers;
};

// Returns the boundary that costs all requests together the least time, or `start` if recomputing
// everything is best. A tier that has not been measured counts as fast.
uint32_t ChooseRestore(const RestoreOffer& offer, const PrefillCost& prefill);

}  // namespace kvloft
