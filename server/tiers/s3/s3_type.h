// The tier type `s3`: a shared tier (server/tiers/shared/shared_tier.h) in a bucket.
#pragma once

#include "server/tiers/s3/s3_store.h"
#include "server/tiers/tier_type.h"

namespace kvloft {

TierType S3Type();

// Opens the bucket that an `s3` tier's settings name, without a tier on top of it.
absl::StatusOr<S3Store> OpenBucket(const TierConfig& config);

}  // namespace kvloft
