// How a command's outcome reaches the user.
#pragma once

#include "absl/status/status.h"

namespace kvloft {

// Prints an error, and returns 0, 1 for a failure, or 2 for bad usage or configuration. It is a
// failure too if what was printed to std::cout could not be written.
int ExitStatus(absl::Status status);

}  // namespace kvloft
