// The keys that say who may call: the daemon's own, and those of each tenant.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "common/address.h"
#include "server/access/access_options.h"
#include "server/config/config.h"
#include "server/config/rules.h"
#include "server/config/settings.h"

namespace kvloft {

std::vector<Rule<Config>> AccessRules();
absl::StatusOr<std::vector<TenantOptions>> ReadTenants(const std::vector<ItemSettings>& written);
// Whether the keys fit each other and the listeners. It reads no file.
absl::Status CheckAccess(const AccessOptions& access, const std::vector<Address>& listen);

// What gives the same again: the daemon's keys that differ from the defaults, and a tenant's.
std::vector<Setting> SettingsOf(const AccessOptions& access);
std::vector<Setting> SettingsOf(const TenantOptions& tenant);

}  // namespace kvloft
