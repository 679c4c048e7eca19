// The tier type `peer`: its settings, and how they open a peer tier (peer_tier.h).
#pragma once

#include "server/tiers/tier_type.h"

namespace kvloft {

TierType PeerType();

}  // namespace kvloft
