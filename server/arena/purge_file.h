// An arena's copy of the purge ledger. The file exists from the first purge on.
#pragma once

#include "absl/status/statusor.h"
#include "server/arena/arena_files.h"
#include "server/arena/purge_ledger.h"

namespace kvloft {

inline constexpr char kPurgeFileName[] = "kvloft.purges";

// Empty if there is no file. Fails as PurgeLedger::Parse does.
absl::StatusOr<PurgeLedger> ReadPurges(const ArenaFiles& files);
// Replaces the file at a stroke, and returns once that will survive a power loss.
absl::Status WritePurges(const ArenaFiles& files, const PurgeLedger& purges);

}  // namespace kvloft
