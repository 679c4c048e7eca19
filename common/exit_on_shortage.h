// The last resort of a program that has run out of threads or memory.
#pragma once

#include "absl/status/status.h"

namespace kvloft {

// From now on, a lack of threads or memory that nobody handles ends the program with a message and
// not with an abort. `report` prints the error and returns the exit status. No destructor runs, so
// none can wait for a thread that was never started. Call it once, first thing in main.
void ExitOnShortage(int (*report)(absl::Status));

}  // namespace kvloft
