// The two files in which an arena keeps what it knows of purges: its own ledger, from the first
// purge on, and a copy of its daemon's list of places.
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

// Empty if there is no file. These fail as the parsers do.
absl::StatusOr<PurgeLedger> ReadPurges(const ArenaFiles& files);
absl::StatusOr<std::optional<StoredPlaces>> ReadPlaces(const std::string& folder);

// Each replaces its file at a stroke, and returns once that will survive a power loss.
absl::Status WritePurges(const ArenaFiles& files, const PurgeLedger& purges);
absl::Status WritePlaces(const ArenaFiles& files, PlaceId holder, const PlaceList& places);

}  // namespace kvloft
