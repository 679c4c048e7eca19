// The daemon's settings. Flags and YAML go through one schema, so they take the same keys and
// values and fail with the same messages.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/address.h"
#include "common/log_format.h"
#include "server/access/access_options.h"
#include "server/config/settings.h"
#include "server/policy/policy.h"
#include "server/tiers/tier_type.h"

namespace kvloft {

struct Config {
  std::vector<Address> listen;
  // HOST:PORT, or nothing for no endpoint.
  std::optional<std::string> metrics;
  // False while `metrics` is only the default, which the daemon can do without.
  bool metrics_chosen = false;
  std::optional<uint64_t> memory_bytes;
  std::string memory_path;
  Policy policy = Policy::kAdaptive;  // Of the pool, and copied to each tier.
  int threads = 1;
  absl::Duration ttl = absl::InfiniteDuration();
  LogFormat log_format = LogFormat::kText;
  std::vector<TierConfig> tiers;
  AccessOptions access;
};

struct KeyHelp {
  std::string name;
  std::string value;  // Such as "SIZE".
  std::string meaning;
  bool repeats = false;
  bool is_switch = false;  // As a flag it needs no value.
};

// The keys beside the lists, each of which is also a flag.
std::vector<KeyHelp> DaemonKeys();
std::vector<KeyHelp> TierKeys(const TierType& type);
std::vector<KeyHelp> TenantKeys();

// The defaults, then `file`, then `flags`; a later list replaces an earlier one. Every error is
// InvalidArgument. It creates nothing, and does not ask whether the sizes fit this machine.
absl::StatusOr<Config> MakeConfig(const Settings& file, const Settings& flags);

// As YAML that gives the same Config.
std::string FormatConfig(const Config& config);

// "tier 2 (disk)" for the index 1: what messages call a tier.
std::string TierLabel(size_t index, const TierType& type);

}  // namespace kvloft
