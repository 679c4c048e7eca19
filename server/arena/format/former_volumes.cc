#include "server/arena/format/former_volumes.h"

#include <memory>
#include <optional>

#include "common/hang_watch.h"
#include "server/arena/format/purge_file.h"

namespace kvloft {
namespace {

constexpr absl::Duration kRecallPatience = absl::Milliseconds(500);

}  // namespace

std::map<std::string, Volume> RecallVolumes(const std::vector<std::string>& folders) {
  std::map<PlaceId, Place> latest;
  for (const std::string& folder : folders) {
    const auto stored = std::make_shared<std::optional<StoredPlaces>>();
    const auto read = [stored, folder] { *stored = ReadPlaces(folder).value_or(std::nullopt); };
    if (!RunUnlessItHangs(read, kRecallPatience) || !*stored) continue;
    for (const Place& place : (*stored)->list.places()) {
      Place& known = latest[place.id];
      if (place.revision >= known.revision) known = place;
    }
  }
  std::map<std::string, Volume> volumes;
  std::map<std::string, uint32_t> revisions;
  for (const auto& [id, place] : latest) {
    if (place.retired || !place.volume || place.revision < revisions[place.location]) continue;
    revisions[place.location] = place.revision;
    volumes[place.location] = *place.volume;
  }
  return volumes;
}

}  // namespace kvloft
