// What the cache needs to know about a kind of tier, as separate facts. Each fact names the
// decision that depends on it, so the cache never asks which type a tier is.
#pragma once

#include <cstdint>

namespace kvloft {

// The name under which a lookup reports the hits of a tier to its client.
enum class HitSource : uint8_t { kDisk, kShared, kPeer };

// The defaults are those of a plain tier on the node's own storage.
struct TierTraits {
  HitSource source = HitSource::kDisk;
  // It takes writes and has a size. A tier that stores nothing is always read-only.
  bool stores_chunks = true;
  // It can write a chunk while a store is still copying it into the pool. See WriteSource.
  bool follows_copies = false;
  // It knows from memory which chunks it has. A lookup must call Tier::Ask on one that does not.
  bool has_index = true;
  // Its TierPin really prevents eviction. A store skips a chunk only if such a tier has it.
  bool can_pin = true;
  // Other daemons may read its chunks through this one. Its TierPin must then know the origin.
  bool serves_peers = true;
  // Several daemons write to the same storage, and read what the others have written.
  bool shared = false;
  // It enforces deadlines and has circuit breakers itself, so its TierGuard does neither.
  bool has_own_breaker = false;
  // It stores chunks in packs, and pinning one chunk pins its whole pack.
  bool pins_whole_packs = false;
  // A read takes so long that much of a prefix must be requested at once to hide the latency.
  bool high_latency = false;
};

inline constexpr TierTraits kDiskTierTraits = {.follows_copies = true};

inline constexpr TierTraits kSharedTierTraits = {.source = HitSource::kShared,
                                                 .serves_peers = false,
                                                 .shared = true,
                                                 .pins_whole_packs = true,
                                                 .high_latency = true};

// A peer may evict a chunk at any time and tell nobody. Peers also fail one by one, so their tier
// has a deadline and a breaker for each.
inline constexpr TierTraits kPeerTierTraits = {.source = HitSource::kPeer,
                                               .stores_chunks = false,
                                               .has_index = false,
                                               .can_pin = false,
                                               .serves_peers = false,
                                               .has_own_breaker = true};

}  // namespace kvloft
