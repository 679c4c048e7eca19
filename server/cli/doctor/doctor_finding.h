// What `kvloft doctor` finds, on this machine and in a running daemon.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/config/config.h"

namespace kvloft {

enum class Severity : uint8_t { kOk, kWarning, kProblem };

struct Finding {
  std::string check;  // For scripts. docs/doctor.md lists them.
  Severity severity = Severity::kOk;
  std::string text;
  std::string fix;  // Empty only if all is well.
};

// Whether a daemon with these settings would work here. It changes nothing, and gives up on a tier
// after `timeout`.
std::vector<Finding> CheckNode(const Config& config, absl::Duration timeout);

// What keeps the daemon with this status from hitting.
absl::StatusOr<std::vector<Finding>> Diagnose(const std::string& status_json);

}  // namespace kvloft
