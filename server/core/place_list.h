// Which purges apply where. This is the place to start reading about how far a purge reaches.
//
// A *place* is a pool, a drive, a shared tier or a group of peers. Each has a *ledger*, the set of
// purges that apply to it. A daemon has *met* a place once it has read that place's ledger, and the
// PlaceList has every place that it has met, with the ledger that each should have by now. The list
// is a plain value, and the pool and every drive store a copy (docs/internals/formats.md).
//
// Two rules give a purge its reach:
//
// 1. A purge that is new in the ledger of a listed place is added to the ledger of every listed
//    place. So it follows each path that a copy of a chunk can have taken, and waits in the list
//    for a place that is away.
// 2. A place that is met for the first time joins with the ledger that it has. Its earlier purges
//    do not apply to the others, and theirs do not apply to it. So a node that was once purged does
//    not wipe a fleet that it joins.
//
// A location that is in the settings but cannot be reached at a purge is *awaited*: the purge is
// *owed* to whatever turns up there. The operator can *retire* a place, so that no purge waits for
// it.
//
// Ledgers thus differ between places, and a chunk's Generation means something only under the
// ledger of the place that holds it. RetentionRules::FromPool and ToPool translate it when a copy
// is made.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "server/core/place.h"

namespace kvloft {

// What one daemon tells another in a heartbeat, the Greet call that peers exchange every second.
// Any part may be null.
struct PeerPurges {
  std::shared_ptr<const PlaceList> groups;
  // A daemon of the first release knows no groups, and tells its one ledger.
  std::shared_ptr<const PurgeLedger> ledger;
  // The teller's purges that are meant for this very daemon, whether the two have met or not.
  std::shared_ptr<const PurgeLedger> owed;
};

class PlaceList {
 public:
  // Groups of peers with different ledgers. Beyond this the youngest are forgotten.
  static constexpr size_t kMaxGroupLedgers = 6;
  // The shared tiers and the drives that peers are told of.
  static constexpr size_t kMaxToldTiers = 2;
  static constexpr size_t kMaxToldDrives = 4;
  static constexpr size_t kMaxToldLedgers = kMaxGroupLedgers + kMaxToldTiers + kMaxToldDrives;

  PlaceList() = default;
  explicit PlaceList(std::vector<Place> places);

  // In order of id.
  absl::Span<const Place> places() const { return places_; }
  // These give null for a place that is not listed.
  const Place* Find(PlaceId id) const;
  const Place* Find(const PlaceReport& report) const;
  const Place* FindAwaited(absl::string_view location) const;
  // The purges that the peer at an address has yet to be told, or null. A retired address is owed
  // none, because a stranger may take it. The former peer learns them from its group.
  std::shared_ptr<const PurgeLedger> OwedTo(absl::string_view address) const;
  // Whether the operator has retired what was last seen there.
  bool IsRetired(absl::string_view location) const;

  // All that other daemons are told: the groups, the shared tiers by which two daemons may have met
  // before their first heartbeat, and the drives that have missed a first heartbeat. Tiers and
  // drives come retired and without a location, so that no purge of the listener waits for them.
  PlaceList PeerGroups() const;
  // The ledger by which origins are stated between peers. Null before any peer has been met.
  std::shared_ptr<const PurgeLedger> PeerLedger() const;

  // Merges another daemon's list, or an earlier run's, by the two rules above.
  void Merge(const PlaceList& other);
  // Adds or updates a place whose storage has been read. The list in its report is for Merge.
  void Meet(const PlaceReport& report);
  void MergeFromPeer(const PeerPurges& told);
  // Begins a group of peers, unless it has one.
  void EnsurePeerGroup();
  // Once the daemon has met peers, gives each drive its PeerRecord.
  void RecordPeers(absl::FunctionRef<bool(const Place& drive)> is_in_use);
  // For a daemon whose pool and drives were written by the first release, before it meets them.
  // They count as having met the shared tiers and the peers among `reports`.
  void Inherit(absl::Span<const PlaceReport> reports);
  // If the daemon was upgraded from the first release and has no group of peers yet, it joins the
  // one group that all such daemons share.
  void InheritPeers();

  absl::Status CheckRoomFor(const PurgeRecord& purge) const;
  void AddToAll(absl::Span<const PurgeRecord> purges);
  // From now on, each purge is also owed to whatever turns up at this location.
  void Await(PlaceKind kind, const std::string& location);
  // Makes the purges that are owed to `awaited`, such as a DNS name, owed to `location` too.
  void CopyOwedPurges(PlaceId awaited, PlaceKind kind, const std::string& location);
  void Forget(PlaceId id);
  void Retire(PlaceId id);
  void RecordErased(PlaceId id, uint64_t version);

  friend bool operator==(const PlaceList& a, const PlaceList& b);

 private:
  const Place* FindFirstRelease() const;
  Place* Edit(PlaceId id);
  uint32_t NextRevision() const;
  Place& Insert(Place place);
  std::shared_ptr<const PurgeLedger> FirstLedgerOf(const PlaceReport& report) const;
  void TakeOwed(const PurgeLedger& owed, const PlaceList* groups);
  void Learn(PlaceId id, const PurgeLedger& purges);
  void ApplyOwedPurges(PlaceId id, const std::string& location);
  void Describe(PlaceId id, const PlaceReport& report);
  void Tidy();
  void ShareEqualLedgers();
  void BoundGroups();
  void BoundRetired();

  std::vector<Place> places_;
};

}  // namespace kvloft
