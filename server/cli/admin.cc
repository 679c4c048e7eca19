// `kvloft drain`, `kvloft purge` and `kvloft retire`, each of which makes one call to a daemon.
#include "client/cpp/client.h"
#include "common/status.h"
#include "server/cli/commands.h"

namespace kvloft {

absl::Status RunDrain(const DrainArguments& arguments) {
  KVLOFT_ASSIGN_OR_RETURN(
      const client::Client daemon,
      client::Client::Connect(arguments.address, {.timeout = arguments.timeout}));
  absl::Status drained = daemon.Drain();
  if (!absl::IsDeadlineExceeded(drained)) return drained;
  return absl::DeadlineExceededError(
      absl::StrCat("not drained within ", absl::FormatDuration(arguments.timeout),
                   "; see each tier's backlog in 'kvloft status', or raise --timeout"));
}

absl::Status RunPurge(const PurgeArguments& arguments) {
  if (arguments.name == "" || arguments.tenant == "") {
    return InvalidArgument("the name after --namespace or --tenant is empty; see 'kvloft status'");
  }
  if (arguments.all == (arguments.name || arguments.tenant)) {
    return InvalidArgument(
        "say what to purge: --namespace NAME, --tenant NAME or both, or else --all");
  }
  KVLOFT_ASSIGN_OR_RETURN(
      const client::Client daemon,
      client::Client::Connect(arguments.address, {.timeout = arguments.timeout}));
  return daemon.Purge(
      {.namespace_name = arguments.name, .tenant = arguments.tenant, .all = arguments.all});
}

absl::Status RunRetire(const RetireArguments& arguments) {
  KVLOFT_ASSIGN_OR_RETURN(
      const client::Client daemon,
      client::Client::Connect(arguments.address, {.timeout = arguments.timeout}));
  return daemon.Retire(arguments.location);
}

}  // namespace kvloft
