// Opens a secondary tier without letting its storage hold up the start.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "server/tiers/tier.h"
#include "server/tiers/tier_config.h"

namespace kvloft {

// Waits for as long as the opening makes progress, and fails as TierType::open does. If the opening
// hangs, or a shared tier is Unavailable, the result holds nothing and fails every probe until the
// real tier is there. A probe repeats an opening that has failed.
absl::StatusOr<std::unique_ptr<Tier>> OpenTier(const TierConfig& config);

}  // namespace kvloft
