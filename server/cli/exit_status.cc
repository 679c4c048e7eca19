#include "server/cli/exit_status.h"

#include <iostream>

#include "common/log.h"
#include "common/log_format.h"

namespace kvloft {

int ExitStatus(absl::Status status) {
  if (!std::cout.flush()) status.Update(absl::UnavailableError("cannot write to standard output"));
  if (status.ok()) return 0;
  if (CurrentLogFormat() == LogFormat::kJson) {
    LogError(status.message());
  } else {
    std::cerr << "kvloft: " << status.message() << "\n";
  }
  return absl::IsInvalidArgument(status) ? 2 : 1;
}

}  // namespace kvloft
