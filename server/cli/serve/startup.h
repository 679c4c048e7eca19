// The start-up steps of `kvloft serve`, which run on the main thread. Their errors name the setting
// at fault.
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

// Returns AlreadyExists if something answers on one of the Unix sockets. This early check lets a
// second daemon fail before it resizes the pool. The RPC server makes the binding check later.
absl::Status CheckSocketsAreFree(const Config& config);

// Returns null if the endpoint is off, or if it was not asked for and cannot start on its default
// port.
absl::StatusOr<std::unique_ptr<HttpEndpoint>> StartMetrics(const Config& config);

// Both log how many chunks they adopted from an earlier run.
absl::StatusOr<std::vector<std::unique_ptr<Tier>>> OpenTiers(const Config& config);
absl::StatusOr<std::unique_ptr<Pool>> OpenPool(const Config& config);

// Probes each tier once, and waits briefly for the answers. It fails only if a tier reports that
// its settings are wrong.
absl::Status TryTiers(const Config& config, Cache& cache);

}  // namespace kvloft
