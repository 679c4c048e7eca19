// The keys that the daemon takes beside its lists, and what each does to the configuration.
#pragma once

#include <vector>

#include "absl/status/status.h"
#include "server/config/config.h"
#include "server/config/settings.h"

namespace kvloft {

absl::Status ApplyDaemonSettings(const std::vector<Setting>& settings, Config& config);

}  // namespace kvloft
