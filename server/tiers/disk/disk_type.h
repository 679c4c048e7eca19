// `type=disk`.
#pragma once

#include "server/tiers/tier_type.h"

namespace kvloft {

TierType DiskType();

}  // namespace kvloft
