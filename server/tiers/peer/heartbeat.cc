#include "server/tiers/peer/heartbeat.h"

#include <unistd.h>

#include <array>
#include <climits>
#include <utility>

#include "common/status.h"
#include "server/core/place_format.h"

namespace kvloft {
namespace {

std::string DigestOf(const std::string& stored) {
  return std::string(Id<PurgeLedger>::Digest(stored).view());
}

std::string HostName() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), HOST_NAME_MAX);
  return name.data();
}

// These two return null for a field that was left out.
absl::StatusOr<std::shared_ptr<const PurgeLedger>> LedgerIn(const std::string& field) {
  if (field.empty()) return nullptr;
  KVLOFT_ASSIGN_OR_RETURN(PurgeLedger ledger, PurgeLedger::Parse(field));
  return std::make_shared<PurgeLedger>(std::move(ledger));
}

absl::StatusOr<std::shared_ptr<const PlaceList>> GroupsIn(const std::string& field) {
  if (field.empty()) return nullptr;
  KVLOFT_ASSIGN_OR_RETURN(StoredPlaces stored, ParsePlaces(field));
  return std::make_shared<PlaceList>(std::move(stored.list));
}

}  // namespace

SentGroups::SentGroups(const PlaceList& places)
    : groups(std::make_shared<PlaceList>(places.PeerGroups())),
      stored_groups(SerializePlaces(0, *groups)),
      groups_digest(DigestOf(stored_groups)),
      ledger(groups->PeerLedger() ? groups->PeerLedger() : std::make_shared<PurgeLedger>()),
      stored_ledger(ledger->Serialize()),
      ledger_digest(DigestOf(stored_ledger)) {}

v1::GreetRequest MakeHeartbeatRequest(const SentGroups& ours, const HeartbeatReply* last,
                                      const PurgeLedger* owed) {
  v1::GreetRequest request;
  request.set_daemon_id(std::string(ThisDaemon().view()));
  request.set_host(HostName());
  request.set_purges_digest(ours.ledger_digest);
  request.set_groups_digest(ours.groups_digest);
  const bool may_know_groups = last == nullptr || !last->groups_digest.empty();
  if (may_know_groups) {
    if (last == nullptr || last->groups_digest != ours.groups_digest) {
      request.set_groups(ours.stored_groups);
    }
    if (owed != nullptr) request.set_owed_purges(owed->Serialize());
  }
  if (last != nullptr && may_know_groups) return request;
  if (owed != nullptr) {
    PurgeLedger both = *ours.ledger;
    both.Add(PurgeLedger().NewPurgesIn(*owed));
    request.set_purges(both.Serialize());
  } else if (last == nullptr || last->ledger_digest != ours.ledger_digest) {
    request.set_purges(ours.stored_ledger);
  }
  return request;
}

absl::StatusOr<PeerPurges> ParseHeartbeat(const v1::GreetRequest& request) {
  PeerPurges told;
  if (request.groups_digest().empty()) {
    KVLOFT_ASSIGN_OR_RETURN(told.ledger, LedgerIn(request.purges()));
  } else {
    KVLOFT_ASSIGN_OR_RETURN(told.groups, GroupsIn(request.groups()));
    KVLOFT_ASSIGN_OR_RETURN(told.owed, LedgerIn(request.owed_purges()));
  }
  return told;
}

v1::GreetResponse WriteAnswer(const SentGroups& ours, const v1::GreetRequest& request) {
  v1::GreetResponse response;
  response.set_daemon_id(std::string(ThisDaemon().view()));
  response.set_purges_digest(ours.ledger_digest);
  response.set_groups_digest(ours.groups_digest);
  if (request.groups_digest().empty()) {
    if (request.purges_digest() != ours.ledger_digest) response.set_purges(ours.stored_ledger);
  } else if (request.groups_digest() != ours.groups_digest) {
    response.set_groups(ours.stored_groups);
  }
  return response;
}

absl::StatusOr<HeartbeatReply> ParseHeartbeatResponse(const v1::GreetResponse& response,
                                                      const SentGroups& ours) {
  const std::optional<DaemonId> daemon = DaemonId::FromBytes(response.daemon_id());
  if (!daemon || response.purges_digest().size() != kIdBytes ||
      response.groups_digest().size() > kIdBytes) {
    return absl::DataLossError("its heartbeat is malformed");
  }
  HeartbeatReply reply{*daemon, response.groups_digest(), response.purges_digest()};
  KVLOFT_ASSIGN_OR_RETURN(reply.told.groups, GroupsIn(response.groups()));
  KVLOFT_ASSIGN_OR_RETURN(reply.told.ledger, LedgerIn(response.purges()));
  // A peer of the first release has been met even if it sent no ledger, so a group must be started.
  if (reply.groups_digest.empty() && reply.told.ledger == nullptr &&
      ours.groups->PeerLedger() == nullptr) {
    reply.told.ledger = ours.ledger;
  }
  return reply;
}

}  // namespace kvloft
