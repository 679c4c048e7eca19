// The name of the access log's file in an arena's folder. ArenaFiles only creates the file, and
// server/cache/access_log fills it.
#pragma once

namespace kvloft {

inline constexpr char kAccessLogName[] = "kvloft.accesses";

}  // namespace kvloft
