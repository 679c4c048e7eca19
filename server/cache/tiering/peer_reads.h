// The cache's side of both ends of peering: what it asks of other daemons before a lookup, and what
// it lends them. Lending changes no rank, promotes nothing and counts as no hit. Any thread may
// call these, and none waits.
#pragma once

#include <cstdint>
#include <optional>

#include "absl/functional/any_invocable.h"
#include "server/cache/model/namespaces.h"
#include "server/cache/tiering/hierarchy.h"

namespace kvloft {

// Asks about the chunks from index `first` on that no earlier tier holds. Runs `done` at once if
// the earlier tiers have all of those that a hit of the whole chain needs.
void AskPeers(Hierarchy& hierarchy, const Chain& chain, size_t first,
              absl::AnyInvocable<void()> done);

// Nothing unless the pool or a local tier holds the chunk.
std::optional<Origin> FindForPeer(Hierarchy& hierarchy, const ChunkId& id);

// Fills `pages` with a copy that has passed its checksum, or fails with NotFound. A drive that
// hangs may touch them after `done`, and keeps their owner for that long.
void ServePeerRead(Hierarchy& hierarchy, const ChunkInfo& chunk, Bytes pages,
                   TierGuard::PagesOwner owner, Tier::ReadDone done);

}  // namespace kvloft
