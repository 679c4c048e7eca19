#include "server/cli/exit_status.h"

#include <iostream>

namespace kvloft {

int ExitStatus(const absl::Status& status) {
  if (status.ok()) return 0;
  std::cerr << "kvloft: " << status.message() << "\n";
  return absl::IsInvalidArgument(status) ? 2 : 1;
}

}  // namespace kvloft
