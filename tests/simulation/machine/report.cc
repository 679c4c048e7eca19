#include "tests/simulation/machine/report.h"

#include <cstdio>

#include "common/log.h"
#include "tests/simulation/machine/scheduler.h"

namespace kvloft {

// In place of common/log.cc: the daemon's log is part of the trace.
void WriteLog(LogLevel /*level*/, absl::string_view message) {
  if (simulation::tracing) simulation::WriteTrace(message);
}

void simulation::WriteTrace(absl::string_view line) {
  std::fprintf(stderr, "%14.6f node %zu thread %-3zu %.*s\n", absl::ToDoubleSeconds(Uptime()),
               ThisMachine(), ThisThread(), static_cast<int>(line.size()), line.data());
}

}  // namespace kvloft
