// Builds and parses the messages of a heartbeat, which is the Greet RPC. In it two daemons tell
// each other of their purges. Any thread may call these functions.
//
// A daemon of the first release sends and expects one purge ledger. Later releases send their
// groups of peers (server/core/place_list.h), and are recognised by the digest of those. The ledger
// or the groups are left out if the other side's digest shows that it has the same.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "kvloft/v1/peer.pb.h"
#include "server/core/place_list.h"
#include "server/tiers/peer/wire.h"

namespace kvloft {

// A daemon's groups of peers, serialised and hashed once for all heartbeats.
struct SentGroups {
  explicit SentGroups(const PlaceList& places);

  std::shared_ptr<const PlaceList> groups;
  std::string stored_groups;
  std::string groups_digest;
  std::shared_ptr<const PurgeLedger> ledger;  // The PeerLedger, or an empty one.
  std::string stored_ledger;
  std::string ledger_digest;
};

// What the sender of a heartbeat learns from the response.
struct HeartbeatReply {
  DaemonId daemon;
  std::string groups_digest;  // Empty from a daemon of the first release.
  std::string ledger_digest;
  PeerPurges told;
};

// `last` is that peer's previous reply, or null. `owed` holds the purges that have yet to be
// delivered to its address, or is null.
v1::GreetRequest MakeHeartbeatRequest(const SentGroups& ours, const HeartbeatReply* last,
                                      const PurgeLedger* owed);
absl::StatusOr<PeerPurges> ParseHeartbeat(const v1::GreetRequest& request);

// The receiver's side: the response to a heartbeat that ParseHeartbeat has parsed.
v1::GreetResponse WriteAnswer(const SentGroups& ours, const v1::GreetRequest& request);
// `ours` must be the groups that the request was made from.
absl::StatusOr<HeartbeatReply> ParseHeartbeatResponse(const v1::GreetResponse& response,
                                                      const SentGroups& ours);

}  // namespace kvloft
