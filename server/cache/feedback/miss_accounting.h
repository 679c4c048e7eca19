// Counts what requests ask for, and why they do not get it. Each count goes to the namespace and to
// the daemon's total. Any thread may call these.
#pragma once

#include <cstdint>

#include "absl/types/span.h"
#include "server/cache/model/namespaces.h"
#include "server/cache/read/prefix_match.h"
#include "server/cache/tiering/hierarchy.h"

namespace kvloft {

void CountLookup(Hierarchy& hierarchy, const Namespace& space, uint64_t tokens);
void CountMiss(Hierarchy& hierarchy, const Namespace& space, Miss reason, uint64_t tokens);
// Gives each position beyond the hit its one reason. `fates` are those of AccessTracker::Request.
void CountMisses(Hierarchy& hierarchy, const Chain& chain, const Hit& hit,
                 absl::Span<const Fate> fates);

}  // namespace kvloft
