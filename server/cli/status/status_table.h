// What `kvloft status` prints for people. Control characters, which clients may put in names, do
// not reach the terminal.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "server/cli/status/status_window.h"

namespace kvloft {

// All that the daemon has counted since its start.
absl::StatusOr<std::string> StatusTable(const std::string& status_json);

// The figures of the dashboard, the most telling first.
absl::StatusOr<std::string> RatesTable(const RecentStatus& recent);

// For JSON that lacks the expected shape.
absl::Status UnreadableStatus(absl::string_view cause);

}  // namespace kvloft
