// What engines and operators ask of one daemon of the fleet, with each answer checked against the
// model. It runs on a thread of the daemon's process, and so dies with it.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "tests/simulation/fleet/bans.h"
#include "tests/simulation/fleet/bucket.h"
#include "tests/simulation/fleet/fleet.h"
#include "tests/simulation/fleet/promises.h"

namespace kvloft::simulation {

// All that lasts for the whole of a fleet's seed.
struct FleetWorld {
  Fleet fleet;
  Bucket bucket;
  Bans bans{fleet};
  Promises promises{fleet, bans};
  size_t stores_before_calm = 0;
};

// The places of each tier of the node's daemon, by the tier's name.
std::map<std::string, Places> TiersOf(const Node& node);

class Client {
 public:
  Client(FleetWorld& world, const Node& node);

  // Stores or loads a random prompt.
  void Act();
  void Purge(const Scope& scope);
  void Retire(PlaceName place);
  // These places must hold what they were promised to, and are promised all that they hold now.
  void CheckHoldings(Places places);
  // In a calm: nothing is served that must miss, and what the fleet owes this node arrives.
  void CheckLookups();

 private:
  NamespaceId Open(const Space& space);
  // The versions that the daemon may still hold.
  Versions Undead(const Prompt& prompt) const;
  // The places of the tiers that hold the whole prompt.
  std::vector<Places> Locate(const Prompt& prompt);
  void Store(const Prompt& prompt);
  void CheckDrained(const Prompt& prompt, Version version, bool undisturbed);
  // Returns how many chunks have arrived.
  uint32_t Load(const Prompt& prompt);
  bool Owed(const Prompt& prompt) const;
  // The names of what is out of reach and must keep a purge from succeeding.
  std::vector<std::string> Obstacles() const;
  void CheckErased(size_t purge, absl::Duration began) const;

  FleetWorld& world_;
  Fleet& fleet_;
  Bans& bans_;
  Promises& promises_;
  const Node& node_;
  Cache& cache_;
  const std::map<std::string, Places> tiers_;
  std::map<Space, NamespaceId> namespaces_;
};

}  // namespace kvloft::simulation
