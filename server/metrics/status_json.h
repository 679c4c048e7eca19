// Formats the cache's statistics as the JSON that `kvloft status --json` prints.
#pragma once

#include <string>

#include "absl/types/span.h"
#include "server/cache/model/stats.h"
#include "server/transfer/cuda/gpu_stats.h"

namespace kvloft {

// Bytes that are not UTF-8, which clients may put in names, become U+FFFD. If `stats` are one
// tenant's, `gpus` are left out, because they show the shapes and the traffic of all tenants.
std::string StatusJson(const CacheStats& stats, absl::Span<const GpuStats> gpus = {});

}  // namespace kvloft
