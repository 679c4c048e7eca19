// Parses the values of `ttl` and `quota`, and converts them into the cache's RetentionConfig.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/config/config.h"
#include "server/core/retention_config.h"

namespace kvloft {

// Returns an infinite duration for "off".
absl::StatusOr<absl::Duration> ReadTtl(const std::string& text);
// Parses "25%" or "8GiB", with "TIER:" in front if the quota is for one tier.
absl::StatusOr<Quota> ReadQuota(const std::string& text);
// These are the inverses of ReadTtl and ReadQuota.
std::string FormatTtl(absl::Duration ttl);
std::string FormatQuota(const Quota& quota);

// Checks that each quota names a tier that holds chunks, and that no tenant has two for one tier.
absl::Status CheckQuotas(const Config& config);
RetentionConfig RetentionOf(const Config& config);

}  // namespace kvloft
