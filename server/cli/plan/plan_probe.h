// Runs the planner's storage probe on a tier's folders or on its bucket.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "planner/storage_probe.h"
#include "server/tiers/tier_config.h"

namespace kvloft {

// While the probe has objects in a bucket, it catches SIGINT, SIGTERM and SIGHUP, deletes the
// objects and returns an error.
absl::StatusOr<plan::StorageSpeed> ProbeTier(const TierConfig& config, uint64_t block_bytes,
                                             const plan::ProbeOptions& options);

}  // namespace kvloft
