// Reads and writes the two files that hold an arena's knowledge of purges: its own ledger, which
// exists from the first purge on, and a copy of its daemon's list of places. The calls block, and
// only one thread at a time may write.
#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "server/arena/format/arena_files.h"
#include "server/core/place_format.h"
#include "server/core/purge_ledger.h"

namespace kvloft {

inline constexpr char kPurgeFileName[] = "kvloft.purges";
inline constexpr char kPlacesFileName[] = "kvloft.places";

// A missing file gives an empty result. A damaged one gives the parser's error.
absl::StatusOr<PurgeLedger> ReadPurges(const ArenaFiles& files);
absl::StatusOr<std::optional<StoredPlaces>> ReadPlaces(const std::string& folder);

// Each replaces its file atomically, and returns once the new one will survive a power loss.
absl::Status WritePurges(const ArenaFiles& files, const PurgeLedger& purges);
absl::Status WritePlaces(const ArenaFiles& files, PlaceId holder, const PlaceList& places);

}  // namespace kvloft
