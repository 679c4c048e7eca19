// Formats the cache's statistics for /metrics. docs/metrics.md lists the families.
#pragma once

#include <string>

#include "server/cache/model/stats.h"

namespace kvloft {

// Labels come from the configuration and from fixed lists of reasons, never from a client, so the
// number of series is fixed at start-up.
std::string PrometheusText(const CacheStats& stats);

}  // namespace kvloft
