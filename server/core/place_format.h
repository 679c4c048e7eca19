// The stored form of a list of places, in which it also travels between peers.
// docs/internals/formats.md describes it.
#pragma once

#include <cstddef>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "common/size.h"
#include "server/core/place_list.h"

namespace kvloft {

// Far more than a daemon's 1,024 drives need, unless hundreds have long ledgers of their own.
inline constexpr size_t kMaxStoredPlacesBytes = 256 * kMiB;

struct StoredPlaces {
  PlaceId holder = 0;  // The place that stores the list, or 0 between peers.
  PlaceList list;
};

// Equal lists give equal bytes.
std::string SerializePlaces(PlaceId holder, const PlaceList& list);
// DataLoss if it is damaged, InvalidArgument if it is of another format version.
absl::StatusOr<StoredPlaces> ParsePlaces(absl::string_view stored);

}  // namespace kvloft
