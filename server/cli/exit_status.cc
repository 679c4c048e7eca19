#include "server/cli/exit_status.h"

#include <iostream>

#include "common/log.h"
#include "common/log_format.h"

namespace kvloft {

int ExitStatus(const absl::Status& status) {
  if (status.ok()) return 0;
  if (CurrentLogFormat() == LogFormat::kJson) {
    LogError(status.message());
  } else {
    std::cerr << "kvloft: " << status.message() << "\n";
  }
  return absl::IsInvalidArgument(status) ? 2 : 1;
}

}  // namespace kvloft
