// What `kvloft status` prints for people.
#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace kvloft {

// `status_json` is what the daemon answered. Control characters, which clients may put in names,
// do not reach the terminal.
absl::StatusOr<std::string> StatusTable(const std::string& status_json);

}  // namespace kvloft
