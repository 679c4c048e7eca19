// The stored list of places, whose groups of peers also come from other daemons.

#include <xxhash.h>

#include <cstring>

#include "server/core/place_format.h"
#include "tests/fuzz/target.h"

namespace kvloft::fuzz {
namespace {

constexpr size_t kHeaderBytes = 32;
constexpr size_t kLedgerCountAt = 24;
constexpr PlaceId kPoolId = 10;
constexpr PurgeRecord kPurge{{1, 2}, 7};

void SealEnd(char* bytes, size_t size_bytes) {
  const uint64_t check = XXH3_64bits(bytes, size_bytes - sizeof check);
  std::memcpy(bytes + size_bytes - sizeof check, &check, sizeof check);
}

// Mends the checks of the ledgers and of the whole, which no fuzzer could guess.
std::string Sealed(absl::string_view input) {
  std::string bytes(input);
  if (bytes.size() < kHeaderBytes + sizeof(uint64_t)) return bytes;
  input.remove_prefix(kLedgerCountAt);
  auto ledgers = Take<uint32_t>(input);
  for (Take<uint32_t>(input); ledgers > 0; --ledgers) {
    const auto size_bytes = Take<uint32_t>(input);
    if (size_bytes < sizeof(uint64_t) || size_bytes > input.size()) break;
    SealEnd(&bytes[bytes.size() - input.size()], size_bytes);
    input.remove_prefix(size_bytes);
  }
  SealEnd(bytes.data(), bytes.size());
  return bytes;
}

PlaceReport Pool() {
  return {.kind = PlaceKind::kPool,
          .location = "/pool",
          .ids = {kPoolId},
          .volume = Volume{5, "/dev/shm", "/pool"},
          .purges = std::make_shared<PurgeLedger>()};
}

PlaceList Example() {
  PlaceList list({{.id = 3, .kind = PlaceKind::kPeerGroup, .purges = Pool().purges}});
  list.Meet(Pool());
  list.AddToAll({kPurge});
  list.Await(PlaceKind::kSharedTier, "/tier");
  return list;
}

void CheckRoundTrip(const PlaceList& list) {
  const StoredPlaces read =
      Required(ParsePlaces(SerializePlaces(1, list)), "what is written can be read");
  Require(read.holder == 1 && read.list == list, "what is written reads the same");
}

bool Run(absl::string_view input) {
  ParsePlaces(input).IgnoreError();
  const absl::StatusOr<StoredPlaces> parsed = ParsePlaces(Sealed(input));
  if (!parsed.ok()) return false;
  CheckRoundTrip(parsed->list);

  PlaceList told = Example();
  told.MergeFromPeer({.groups = std::make_shared<PlaceList>(parsed->list)});
  const Place* const pool = told.Find(kPoolId);
  Require(pool != nullptr && pool->kind == PlaceKind::kPool && pool->location == "/pool",
          "a peer cannot change what a daemon knows of its own storage");
  Require(pool->purges->Judge({1, 2}) != Liveness::kLive, "a peer cannot undo a purge");
  CheckRoundTrip(told);

  PlaceList merged = Example();
  merged.Merge(parsed->list);
  merged.Meet(Pool());
  Require(merged.Find(Pool()) != nullptr, "a place that is met is listed");
  CheckRoundTrip(merged);
  return true;
}

std::vector<std::string> Seeds() {
  return {SerializePlaces(0, {}), SerializePlaces(kPoolId, Example()),
          SerializePlaces(0, Example().PeerGroups())};
}

const bool registered = Register({"places", Run, Seeds});

}  // namespace
}  // namespace kvloft::fuzz
