// The steps of `kvloft serve` that come before the cache. Errors name the setting at fault.
#pragma once

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "server/cache/cache.h"
#include "server/config/config.h"
#include "server/metrics/http_endpoint.h"
#include "server/tiers/pool/pool.h"
#include "server/tiers/tier.h"

namespace kvloft {

// AlreadyExists if something answers on one of the Unix sockets. It lets a second daemon fail
// before it has resized the pool; the RPC server has the last word.
absl::Status CheckSocketsAreFree(const Config& config);

// Null if the endpoint is off, or if it was not asked for and its default port is taken.
absl::StatusOr<std::unique_ptr<HttpEndpoint>> StartMetrics(const Config& config);

// Both log what they adopted.
absl::StatusOr<std::vector<std::unique_ptr<Tier>>> OpenTiers(const Config& config);
absl::StatusOr<std::unique_ptr<Pool>> OpenPool(const Config& config);

// Gives the tiers a moment for a round trip each. Fails only if one finds its settings wrong.
absl::Status TryTiers(const Config& config, Cache& cache);

}  // namespace kvloft
