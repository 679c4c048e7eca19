// Finds the longest prefix of a prompt that the tiers hold, and pins it. It asks their in-memory
// indexes and never their storage. Any thread may call these.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "server/cache/feedback/read_cost_model.h"
#include "server/cache/model/chain.h"
#include "server/cache/model/hit.h"
#include "server/cache/model/requests.h"
#include "server/cache/stack/tier_stack.h"

namespace kvloft {

// The chunks from `start` on, up to the first that only peers or the tiers after them might hold.
std::vector<FoundChunk> FindHeadBeforePeers(const TierStack& tiers, const Chain& chain,
                                            uint32_t start);

// With `prefill`, the engine's cost of computing, the hit ends where computing becomes quicker than
// reading. The search goes on from `head`, which is empty or what FindHeadBeforePeers returned.
Hit FindHit(const TierStack& tiers, ReadCostModel& read_costs, const Chain& chain, uint32_t start,
            const std::optional<PrefillCost>& prefill, std::vector<FoundChunk> head);

// Each position from `start` to the hit's end counts under the last level that has one of its
// chunks. One that needs no chunk, because it lies before every window, counts under the pool.
HitSources SourcesOf(const TierStack& tiers, const Chain& chain, uint32_t start, const Hit& hit);

}  // namespace kvloft
