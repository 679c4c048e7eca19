#include "server/core/place_format.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "common/status.h"
#include "server/core/packed.h"

namespace kvloft {
namespace {

constexpr uint32_t kPlacesVersion = 1;
constexpr std::array<char, 8> kPlacesMagic = {'K', 'V', 'L', 'O', 'F', 'T', 'P', 'S'};
constexpr uint32_t kMaxPlaces = 16384;

// The ledgers follow, then the places, and then a check of all that lies before it.
struct PlacesHeader {
  std::array<char, 8> magic = kPlacesMagic;
  uint32_t version = kPlacesVersion;
  uint32_t unused = 0;
  PlaceId holder = 0;
  uint32_t ledgers = 0;
  uint32_t places = 0;
};

// The location, the mount point and the inner path follow.
struct PlaceFields {
  PlaceId id = 0;
  uint64_t erased_version = 0;
  uint64_t file_system_id = 0;
  uint32_t ledger = 0;  // Its number, from 0.
  uint32_t revision = 0;
  PlaceKind kind{};
  Acquaintance acquaintance{};
  uint8_t retired = 0;
  uint8_t has_volume = 0;
  PeerRecord peer_record{};
  std::array<uint8_t, 3> unused{};
};
static_assert(sizeof(PlacesHeader) == 32 && sizeof(PlaceFields) == 40);

using Ledgers = std::vector<std::shared_ptr<const PurgeLedger>>;

void PackText(std::string& bytes, const std::string& text) {
  PackFields(bytes, static_cast<uint32_t>(text.size()));
  bytes += text;
}

bool UnpackText(absl::string_view& bytes, std::string& text) {
  uint32_t size_bytes = 0;
  if (!UnpackFields(bytes, size_bytes) || size_bytes > bytes.size()) return false;
  text = std::string(bytes.substr(0, size_bytes));
  bytes.remove_prefix(size_bytes);
  return true;
}

void PackPlace(std::string& bytes, const Place& place, uint32_t ledger) {
  const Volume volume = place.volume.value_or(Volume());
  PackFields(bytes, PlaceFields{place.id, place.erased_version, volume.file_system_id, ledger,
                                place.revision, place.kind, place.acquaintance, place.retired,
                                place.volume.has_value(), place.peer_record});
  for (const std::string* text : {&place.location, &volume.mount_point, &volume.inner_path}) {
    PackText(bytes, *text);
  }
}

bool UnpackPlace(absl::string_view& bytes, const Ledgers& ledgers, Place& place) {
  PlaceFields fields;
  if (!UnpackFields(bytes, fields) || fields.ledger >= ledgers.size() ||
      fields.kind > PlaceKind::kFirstRelease || fields.acquaintance > Acquaintance::kInherited ||
      fields.peer_record > PeerRecord::kMissed) {
    return false;
  }
  place = {.id = fields.id,
           .kind = fields.kind,
           .acquaintance = fields.acquaintance,
           .retired = fields.retired != 0,
           .peer_record = fields.peer_record,
           .revision = fields.revision,
           .erased_version = fields.erased_version,
           .purges = ledgers[fields.ledger]};
  Volume volume{fields.file_system_id};
  if (!UnpackText(bytes, place.location) || !UnpackText(bytes, volume.mount_point) ||
      !UnpackText(bytes, volume.inner_path)) {
    return false;
  }
  if (fields.has_volume != 0) place.volume = std::move(volume);
  return true;
}

}  // namespace

std::string SerializePlaces(PlaceId holder, const PlaceList& list) {
  Ledgers ledgers;
  std::string places;
  for (const Place& place : list.places()) {
    const size_t ledger = std::ranges::find(ledgers, place.purges) - ledgers.begin();
    if (ledger == ledgers.size()) ledgers.push_back(place.purges);
    PackPlace(places, place, ledger);
  }
  std::string bytes;
  PackFields(bytes, PlacesHeader{.holder = holder,
                                 .ledgers = static_cast<uint32_t>(ledgers.size()),
                                 .places = static_cast<uint32_t>(list.places().size())});
  for (const auto& ledger : ledgers) PackText(bytes, ledger->Serialize());
  bytes += places;
  PackChecksum(bytes);
  return bytes;
}

absl::StatusOr<StoredPlaces> ParsePlaces(absl::string_view stored) {
  absl::Status damaged = absl::DataLossError("the list of places is damaged");
  absl::string_view body = stored;
  PlacesHeader header;
  if (!UnpackChecksum(body) || !UnpackFields(body, header) || header.magic != kPlacesMagic) {
    return damaged;
  }
  if (header.version != kPlacesVersion) {
    return InvalidArgument("the list of places has format version ", header.version,
                           " and this kvloft reads version ", kPlacesVersion, "; upgrade kvloft");
  }
  if (header.places > kMaxPlaces || header.ledgers > header.places) return damaged;
  Ledgers ledgers;
  for (std::string text; ledgers.size() < header.ledgers;) {
    if (!UnpackText(body, text)) return damaged;
    KVLOFT_ASSIGN_OR_RETURN(PurgeLedger ledger, PurgeLedger::Parse(text));
    ledgers.push_back(std::make_shared<PurgeLedger>(std::move(ledger)));
  }
  std::vector<Place> places;
  while (places.size() < header.places) {
    if (!UnpackPlace(body, ledgers, places.emplace_back())) return damaged;
  }
  if (!body.empty()) return damaged;
  return StoredPlaces{header.holder, PlaceList(std::move(places))};
}

}  // namespace kvloft
