// The peer tier and the peer service without gRPC, which cannot run on fibers. A call runs on a
// thread of the other daemon's process, and makes the same calls on its cache as PeerService does.
#pragma once

#include <memory>

#include "server/tiers/tier.h"
#include "tests/simulation/fleet/fleet.h"

namespace kvloft::simulation {

inline constexpr char kPeersName[] = "peers";

// Reaches the peers that `node` lists.
std::unique_ptr<Tier> OpenPeers(Fleet& fleet, const Node& node);

}  // namespace kvloft::simulation
