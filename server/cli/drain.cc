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

}  // namespace kvloft
