// The values of `ttl` and `quota`, and what the cache is told of them.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/config/config.h"
#include "server/core/retention_config.h"

namespace kvloft {

// Infinite for "off".
absl::StatusOr<absl::Duration> ReadTtl(const std::string& text);
// "25%" or "8GiB", with "TIER:" before it if it is for one tier.
absl::StatusOr<Quota> ReadQuota(const std::string& text);
// What gives the same again.
std::string FormatTtl(absl::Duration ttl);
std::string FormatQuota(const Quota& quota);

// Whether each quota names a tier that holds chunks, and no two of a tenant the same.
absl::Status CheckQuotas(const Config& config);
RetentionConfig RetentionOf(const Config& config);

}  // namespace kvloft
