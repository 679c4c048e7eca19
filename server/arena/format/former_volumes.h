// What the pool and the drives remember of the volumes that the tiers lay on. It must be known
// before any tier is opened, which would create its folder. The call waits for storage.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "server/core/volume.h"

namespace kvloft {

// By location, as the pool and the drives in `folders` have it. One that hangs is passed over.
std::map<std::string, Volume> RecallVolumes(const std::vector<std::string>& folders);

}  // namespace kvloft
