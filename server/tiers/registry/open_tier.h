// Opens a secondary tier without letting slow or absent storage hold up the daemon's start. Any
// thread may call it.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "server/tiers/tier.h"
#include "server/tiers/tier_config.h"

namespace kvloft {

// Waits for as long as the opening makes progress, and fails as TierType::open does. If the opening
// hangs, or a shared tier is Unavailable, this returns a proxy. The proxy is empty and fails every
// probe until the real tier is open, and then forwards to it. Each probe retries a failed opening.
absl::StatusOr<std::unique_ptr<Tier>> OpenTier(const TierConfig& config);

}  // namespace kvloft
