// `type=s3`.
#pragma once

#include "server/tiers/tier_type.h"

namespace kvloft {

TierType S3Type();

}  // namespace kvloft
