// Chooses how much of a hit to restore. The engine computes the rest, after the load has ended.
#pragma once

#include <cstdint>

#include "absl/types/span.h"
#include "server/policy/prefill_cost.h"
#include "server/policy/read_meter.h"

namespace kvloft {

// A chunk of a hit that the pool lacks. Those in the pool cost next to nothing.
struct ChunkToRead {
  uint32_t position = 0;
  uint32_t window_chunks = 0;  // Of its group.
  uint32_t tier = 0;
  uint64_t size_bytes = 0;
  bool queued = false;  // It is among its tier's queued bytes already.
};

struct TierToRead {
  ReadSpeed speed;
  // How much one load asks of it at a time.
  uint64_t window_bytes = 0;
  uint64_t window_chunks = 0;
};

struct RestoreOffer {
  uint32_t start = 0;
  uint32_t chunk_tokens = 0;
  absl::Span<const uint32_t> boundaries;  // At which every group has what it needs, ascending.
  absl::Span<const ChunkToRead> chunks;   // Head first.
  absl::Span<const TierToRead> tiers;
};

// The boundary that costs all requests together the least time, or `start`. A tier that has not
// been measured counts as quick.
uint32_t ChooseRestore(const RestoreOffer& offer, const PrefillCost& prefill);

}  // namespace kvloft
