// The pools and disks of other daemons, as a tier that is only read.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "server/tiers/peer/peer_link.h"
#include "server/tiers/tier.h"

namespace kvloft {

struct PeerOptions {
  std::string name;
  std::vector<std::string> targets;  // Each is HOST:PORT.
  LinkOptions link;
};

std::unique_ptr<Tier> OpenPeerTier(PeerOptions options);

}  // namespace kvloft
