// `type=peer`.
#pragma once

#include "server/tiers/tier_type.h"

namespace kvloft {

TierType PeerType();

}  // namespace kvloft
