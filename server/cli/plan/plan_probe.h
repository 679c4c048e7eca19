// Points the planner's storage probe at a tier's folders or at its bucket.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "planner/storage_probe.h"
#include "server/tiers/tier_config.h"

namespace kvloft {

// While it has objects in a bucket, it takes SIGINT, SIGTERM and SIGHUP, deletes them and fails.
absl::StatusOr<plan::StorageSpeed> ProbeTier(const TierConfig& config, uint64_t block_bytes,
                                             const plan::ProbeOptions& options);

}  // namespace kvloft
