// `type=s3`.
#pragma once

#include "server/tiers/s3/s3_store.h"
#include "server/tiers/tier_type.h"

namespace kvloft {

TierType S3Type();

// The objects under a tier of this type.
absl::StatusOr<S3Store> OpenBucket(const TierConfig& config);

}  // namespace kvloft
