// A place is something that purges apply to: a pool, a drive, a shared tier or a group of peers.
// place_list.h tells how purges pass between places.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "server/core/purge_ledger.h"
#include "server/core/volume.h"

namespace kvloft {

class PlaceList;

// Random, and stored in the place itself, so that it is known again at any path.
using PlaceId = uint64_t;
// Stands in for the id of a place that has none stored.
PlaceId IdOfLocation(absl::string_view location);

// The numbers are stored.
enum class PlaceKind : uint8_t {
  kPool = 0,
  kDrive = 1,
  kSharedTier = 2,
  // Daemons that have exchanged heartbeats. It holds no chunks, and its ledger is the one by which
  // they state a chunk's origin to each other.
  kPeerGroup = 3,
  // One address of a peer, while that has yet to be told of a purge.
  kPeer = 4,
  // The first release kept no ids and merged all ledgers. This stands for all that it has written.
  kFirstRelease = 5,
};

// The numbers are stored.
enum class Acquaintance : uint8_t {
  kMet = 0,
  // It is in the settings and was out of reach at a purge. Its ledger is what it is owed.
  kAwaited = 1,
  // It was in the settings at the upgrade from the first release, so whatever is found at its
  // location counts as met before.
  kInherited = 2,
};

// Whether a drive's own list shows that its daemon has met peers. The numbers are stored, and a
// merge of two lists keeps the higher.
enum class PeerRecord : uint8_t {
  kNoPeers = 0,
  kWritten = 1,
  // The drive was away when the daemon first met peers. They are told of it, so that they know the
  // daemon again if this drive is all that it has left.
  kMissed = 2,
};

// What a daemon remembers of a place.
struct Place {
  // Whether it may hold bytes that a purge covers.
  bool purge_pending() const { return !retired && erased_version < purges->version(); }

  friend bool operator==(const Place&, const Place&) = default;

  PlaceId id = 0;
  PlaceKind kind = PlaceKind::kPool;
  Acquaintance acquaintance = Acquaintance::kMet;
  // No purge waits for it. They still apply to it if it comes back.
  bool retired = false;
  PeerRecord peer_record = PeerRecord::kNoPeers;
  // When two lists are merged, the entry with the higher revision gives the location and `retired`.
  uint32_t revision = 0;
  std::string location;  // A path, a bucket's URL or an address.
  std::optional<Volume> volume;
  uint64_t erased_version = 0;  // Of its ledger, when it last finished erasing.
  // Never null. Within a list, equal ledgers are one object.
  std::shared_ptr<const PurgeLedger> purges;
};

// What a tier reports about one of its places.
struct PlaceReport {
  enum class History : uint8_t {
    kRecorded,    // It has an id.
    kNone,        // It is new and empty.
    kUnrecorded,  // It has been used, but has no id: the first release wrote it.
    kDamaged,     // It has had an id, which was lost with its list.
  };

  // False until its storage has been read.
  bool identified() const { return purges != nullptr; }

  friend bool operator==(const PlaceReport&, const PlaceReport&) = default;

  PlaceKind kind = PlaceKind::kDrive;
  std::string location;
  std::string dns_name;  // For a peer's address: the name in the settings that it comes from.
  // For groups of peers: every name in the settings has been resolved.
  bool reachable = false;
  History history = History::kRecorded;
  // A shared tier may have none yet, or several if daemons have begun it at the same moment.
  std::vector<PlaceId> ids;
  std::optional<Volume> volume;
  // The ledger in its storage. For a peer's address, the last one owed that it has received.
  std::shared_ptr<const PurgeLedger> purges;
  // The list that a pool or a drive held when it was opened, or the groups that peers have told of.
  std::shared_ptr<const PlaceList> places;
  // A pool or a drive has yet to try to store the list in its latest rules.
  bool storing_places = false;
};

}  // namespace kvloft
