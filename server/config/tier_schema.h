// The schema of a tier: the keys that every type has, and the parsing of each type's own keys.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "server/config/config.h"
#include "server/config/settings.h"

namespace kvloft {

// The top-level keys of `daemon` must already be set.
absl::StatusOr<std::vector<TierConfig>> ReadTiers(const std::vector<ItemSettings>& written,
                                                  const Config& daemon);

// Returns settings that reproduce the same tier.
std::vector<Setting> SettingsOf(const TierConfig& tier);

}  // namespace kvloft
