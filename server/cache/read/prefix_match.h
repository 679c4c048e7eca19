// Finds how much of a prompt the tiers hold. It asks their indexes and never their storage.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "server/cache/model/namespaces.h"
#include "server/cache/tiering/hierarchy.h"

namespace kvloft {

struct FoundChunk {
  uint32_t index = 0;  // In the chain.
  Level level = kPoolLevel;
  // One of these keeps it from eviction.
  Pin pin;
  std::unique_ptr<TierPin> hold;
};

struct Hit {
  // The boundary that is best to restore.
  uint32_t end = 0;
  // The longest boundary at which every group has what it needs.
  uint32_t held_end = 0;
  // How far some group got.
  uint32_t partial_end = 0;
  // How far the groups that need every chunk all got, or `end` if there is no such group.
  uint32_t reach = 0;
  // False if the pool has every chunk that was found.
  bool below_pool = false;
  // Whether it has given up pins on the pool's copies, to leave itself room there.
  bool streams = false;
  // What an engine that holds everything before the start needs to resume at `end`, head first.
  std::vector<FoundChunk> chunks;
  // A few chunks beyond `end`, to read only so that their tier is measured again.
  std::vector<ChunkInfo> probes;
};

// The chunks from `start` on, up to the first that only peers or the tiers after them might hold.
std::vector<FoundChunk> FindHeadBeforePeers(Hierarchy& hierarchy, const Chain& chain,
                                            uint32_t start);

// Without `prefill`, all that is held is best to restore. It goes on from `head`, which is empty or
// what FindHeadBeforePeers returned.
Hit FindHit(Hierarchy& hierarchy, const Chain& chain, uint32_t start,
            const std::optional<PrefillCost>& prefill, std::vector<FoundChunk> head);

// Each position from `start` to the hit's end counts under the last level that has one of its
// chunks. One that needs no chunk, because it lies before every window, counts under the pool.
HitSources SourcesOf(const Hierarchy& hierarchy, const Chain& chain, uint32_t start,
                     const Hit& hit);

}  // namespace kvloft
