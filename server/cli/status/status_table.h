// Formats the output of `kvloft status` for people. Control characters, which clients may put in
// names, never reach the terminal.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "server/cli/status/status_window.h"

namespace kvloft {

// Shows everything that the daemon has counted since it started.
absl::StatusOr<std::string> StatusTable(const std::string& status_json);

// Shows the recent rates for --watch, with the most important first.
absl::StatusOr<std::string> RatesTable(const RecentStatus& recent);

// Returns the error for a status whose JSON lacks the expected shape.
absl::Status UnreadableStatus(absl::string_view cause);

}  // namespace kvloft
