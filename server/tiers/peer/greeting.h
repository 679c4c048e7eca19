// Both ends of a greeting, in which two daemons tell each other of their purges.
//
// A daemon of the first release sends and expects one ledger. Later ones send their groups of peers
// (server/core/place_list.h), and the digest of those shows that they do. Either is left out when
// the other side is known to have the same.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "kvloft/v1/peer.pb.h"
#include "server/core/place_list.h"
#include "server/tiers/peer/wire.h"

namespace kvloft {

// A daemon's groups, with the forms in which they travel.
struct SentGroups {
  explicit SentGroups(const PlaceList& places);

  std::shared_ptr<const PlaceList> groups;
  std::string stored_groups;
  std::string groups_digest;
  std::shared_ptr<const PurgeLedger> ledger;  // The PeerLedger, or an empty one.
  std::string stored_ledger;
  std::string ledger_digest;
};

// What the caller learns.
struct Greeting {
  DaemonId daemon;
  std::string groups_digest;  // Empty from a daemon of the first release.
  std::string ledger_digest;
  PeerPurges told;
};

// `last` is the callee's previous answer, or null. `owed` may be null.
v1::GreetRequest WriteGreeting(const SentGroups& ours, const Greeting* last,
                               const PurgeLedger* owed);
absl::StatusOr<PeerPurges> ReadGreeting(const v1::GreetRequest& request);

v1::GreetResponse WriteAnswer(const SentGroups& ours, const v1::GreetRequest& request);
// `ours` are those that the greeting was written from.
absl::StatusOr<Greeting> ReadAnswer(const v1::GreetResponse& response, const SentGroups& ours);

}  // namespace kvloft
