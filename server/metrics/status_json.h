// Formats the cache's statistics as the JSON that `kvloft status --json` prints.
#pragma once

#include <string>

#include "server/cache/model/stats.h"

namespace kvloft {

// Bytes that are not UTF-8, which clients may put in names, become U+FFFD.
std::string StatusJson(const CacheStats& stats);

}  // namespace kvloft
