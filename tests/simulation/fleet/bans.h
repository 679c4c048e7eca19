// The half of the fleet's model that says what must not be served. It follows what each pool, drive
// and daemon knows for certain. They may well know more, since news also travels between two calms.
#pragma once

#include <array>
#include <bitset>
#include <cstdint>
#include <vector>

#include "tests/simulation/fleet/fleet.h"

namespace kvloft::simulation {

inline constexpr size_t kMostStores = 64;
using Versions = std::bitset<kMostStores>;
inline constexpr size_t kMostPurges = 16;
using Purges = std::bitset<kMostPurges>;

class Bans {
 public:
  explicit Bans(const Fleet& fleet);

  // The daemon has read these places, and heard from the peers that it reaches.
  void NoteStart(const Node& node, Places read);
  // Every daemon has had the time to hear from all that it reaches, and to write that down.
  void NoteCalm();
  // An empty pool or drive takes its place.
  void NoteLoss(const Node& node, PlaceName place);
  void NoteRetirement(const Node& node, PlaceName place);

  Version BeginStore(const Node& node, const Prompt& prompt);
  // The cache has been called, so a purge that begins now must cover the store.
  void NoteStoreBegun(const Node& node, Version version);
  size_t BeginPurge(const Node& node, const Scope& scope);
  void EndPurge(size_t purge, bool succeeded);

  size_t stores() const { return stores_.size(); }
  Versions VersionsOf(const Prompt& prompt) const;
  Purges KnownTo(const Node& node) const { return daemons_[node.index].purges; }
  Purges KnownToSharedTier() const { return shared_tier_.purges; }
  // The drives and the shared tier that the node's daemon remembers having had, or would at a
  // start.
  Places Remembered(const Node& node) const;
  // What the node's daemon must not serve from now on.
  Versions Purged(const Node& node) const;
  Versions Expired(const Node& node) const;
  // What the purge must have erased.
  Versions ErasedBy(size_t purge) const;

 private:
  // Each pool, drive and shared tier has a bit, and one that replaces it has another.
  using Circle = std::bitset<128>;

  struct Memory {
    // A purge passes only between those that had met when it was made.
    void LearnPurges(const Memory& other);
    void Greet(const Memory& other);
    // Takes in what a pool or a drive holds.
    void Adopt(const Memory& place);

    Circle met;
    std::array<Circle, kMostPurges> met_at_purge;
    Purges purges;
    Places had;  // Others do not learn this.
  };

  struct Store {
    Prompt prompt;
    Circle met;
    absl::Duration began;
    absl::Duration clock_error;                            // Of its daemon.
    absl::Duration stamped_by = absl::InfiniteDuration();  // Until it has begun.
  };

  struct Purge {
    size_t node = 0;
    Versions earlier;  // In its scope.
    // Its daemon's settings, and whom they stand for. The daemon may not have met these, so the
    // purge is certain to cover them only once it has reached them all.
    Places places;
    Nodes peers;
    Circle named;
    bool awaited = true;
  };

  Memory NewPlace() { return {Circle().set(places_made_++)}; }
  Versions Covered(const Memory& memory, size_t purge) const;
  void Tell(const Node& node, size_t purge, const Circle& circle);
  void Deliver(size_t purge);
  absl::Duration LagOf(const Node& node, const Store& store) const;
  void WriteDown(const Node& node);
  void Exchange(const Node& node);
  bool HasReachedAll(size_t purge) const;

  const Fleet& fleet_;
  size_t places_made_ = 0;
  std::array<std::array<Memory, kOwnPlaces.size()>, kNodes> own_places_;
  Memory shared_tier_;
  // A new shared tier gets its id in the background, and only that is known again everywhere.
  bool shared_tier_has_id_ = false;
  std::array<Memory, kNodes> daemons_;
  std::vector<Store> stores_;  // By version.
  std::vector<Purge> purges_;
  Versions on_shared_tier_;  // Perhaps.
};

}  // namespace kvloft::simulation
