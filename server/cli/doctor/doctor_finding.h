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
  std::string check;  // A name for scripts to match. docs/doctor.md lists them.
  Severity severity = Severity::kOk;
  std::string text;
  std::string fix;  // It is empty only if all is well.
};

// Checks whether a daemon with these settings would work on this machine. It changes nothing, and
// waits at most `timeout` for each tier.
std::vector<Finding> CheckNode(const Config& config, absl::Duration timeout);

// Finds the reasons why the daemon that reported this status is missing.
absl::StatusOr<std::vector<Finding>> Diagnose(const std::string& status_json);

}  // namespace kvloft
