// `kvloft purge` and `kvloft retire`.
#include "client/cpp/client.h"
#include "common/status.h"
#include "server/cli/commands.h"

namespace kvloft {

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
