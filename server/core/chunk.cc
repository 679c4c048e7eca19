#include "server/core/chunk.h"

#include <algorithm>

#include "server/core/xxh3.h"

namespace kvloft {

uint64_t StableHash(const ChunkId& id) { return XXH3_64bits(&id, sizeof id); }

uint64_t Checksum(const ChunkInfo& chunk, absl::Span<const Bytes> pages) {
  const uint64_t seed = StableHash(chunk.id);
  if (pages.size() == 1) return XXH3_64bits_withSeed(pages[0].data(), chunk.size_bytes, seed);
  XXH3_state_t state{};
  XXH3_64bits_reset_withSeed(&state, seed);
  size_t left_bytes = chunk.size_bytes;
  for (const Bytes& span : pages) {
    const size_t size_bytes = std::min(left_bytes, span.size());
    XXH3_64bits_update(&state, span.data(), size_bytes);
    left_bytes -= size_bytes;
  }
  return XXH3_64bits_digest(&state);
}

}  // namespace kvloft
