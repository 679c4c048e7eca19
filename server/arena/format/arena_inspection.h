// `kvloft fsck` for the pool and for each drive of a disk tier.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "server/core/inspection.h"

namespace kvloft {

// Verifies every record and every chunk, and changes nothing. A daemon may be using the folder, and
// what it changes meanwhile is not reported. Fails with InvalidArgument if the folder holds no
// arena of this format version.
absl::Status InspectArena(const std::string& folder, Inspection& inspection);

}  // namespace kvloft
