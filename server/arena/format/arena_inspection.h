// `kvloft fsck` for the pool and for each drive of a disk tier.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "server/core/inspection.h"

namespace kvloft {

// Verifies every record and every chunk, and changes nothing. A daemon may be using the folder:
// what it changes meanwhile is left out. InvalidArgument if the folder holds no arena of this
// version.
absl::Status InspectArena(const std::string& folder, Inspection& inspection);

}  // namespace kvloft
