// The schema of the access settings: the daemon's keys for sockets and TLS, and the keys of a
// tenant.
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
// Checks that the keys are consistent with each other and with the listeners. It reads no file.
absl::Status CheckAccess(const AccessOptions& access, const std::vector<Address>& listen);

// These convert options back into settings that reproduce them. Defaults are left out.
std::vector<Setting> SettingsOf(const AccessOptions& access);
std::vector<Setting> SettingsOf(const TenantOptions& tenant);

}  // namespace kvloft
