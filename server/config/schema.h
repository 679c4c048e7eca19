// The keys that the daemon and a tier take, and what each does to the configuration.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "server/config/config.h"
#include "server/config/settings.h"

namespace kvloft {

// Sets everything but the tiers.
absl::Status ApplyDaemonSettings(const std::vector<Setting>& settings, Config& config);

// The name is empty unless the settings give one. `index` counts from 0.
absl::StatusOr<DiskOptions> ReadTierSettings(const TierSettings& tier, size_t index);

// The value of `io` that means `engine`.
std::string IoEngineName(IoEngine engine);

}  // namespace kvloft
