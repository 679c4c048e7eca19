// Reads what the pool and the drives remember of the volumes that the tiers lay on. A tier asks
// this before it creates its folder, so that it creates none beneath the mount point of a missing
// volume.
#pragma once

#include <string>
#include <vector>

#include "server/core/volume.h"

namespace kvloft {

// Reads the lists of places in `folders`, which are those of the pool and the drives. It waits only
// briefly for each. A slower list is read in the background, and counts from when it arrives. Until
// then the result is Unavailable for a folder that is missing or empty and that no other list
// names.
FormerVolumes RecallVolumes(const std::vector<std::string>& folders);

}  // namespace kvloft
