// Replays a stored access log through the calls that live traffic makes. That rebuilds the
// forecasts, the hit ratio curves and each arena's order of eviction. Call it before any traffic.
#pragma once

#include <cstdint>

#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "server/cache/feedback/access_tracker.h"
#include "server/cache/retention/retention.h"
#include "server/cache/stack/tier_stack.h"

namespace kvloft {

// Returns how many accesses it has replayed. It leaves out those that a purge covers, and those of
// a tenant that has no chunks left, which may have been removed from the settings.
uint64_t ReplayAccesses(absl::Span<const absl::string_view> segments, const TierStack& tiers,
                        const Retention& retention, AccessTracker& accesses);

}  // namespace kvloft
