// The keys of a tier: those that every type has, and the reading of a type's own.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "server/config/config.h"
#include "server/config/settings.h"

namespace kvloft {

// `daemon` has its own keys set already.
absl::StatusOr<std::vector<TierConfig>> ReadTiers(const std::vector<ItemSettings>& written,
                                                  const Config& daemon);

// Settings that give the same tier.
std::vector<Setting> SettingsOf(const TierConfig& tier);

}  // namespace kvloft
