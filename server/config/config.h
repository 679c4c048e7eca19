// The daemon's settings. Flags and YAML go through one schema, so they take the same keys and
// values and fail with the same messages.
//
// settings.h holds the settings as they were written. MakeConfig applies tables of rules (rules.h)
// to them, and the rules parse each value with the functions of values.h.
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
#include "server/transfer/cuda/copy_ways.h"

namespace kvloft {

struct Config {
  std::vector<Address> listen;
  // The metrics endpoint as HOST:PORT, or nothing if it is off.
  std::optional<std::string> metrics;
  // It is false while `metrics` is only the default. The daemon then starts even if the port is
  // taken.
  bool metrics_chosen = false;
  std::optional<uint64_t> memory_bytes;
  std::string memory_path;
  Policy policy = Policy::kAdaptive;  // The pool's policy, which is also copied to each tier.
  int threads = 1;
  std::optional<CopyWay> gpu_copy;  // Without it, the ways are timed.
  absl::Duration ttl = absl::InfiniteDuration();
  LogFormat log_format = LogFormat::kText;
  std::vector<TierConfig> tiers;
  AccessOptions access;
};

struct KeyHelp {
  std::string name;
  std::string value;  // The value as the help shows it, such as "SIZE".
  std::string meaning;
  bool repeats = false;
  bool is_switch = false;  // As a flag, a switch needs no value.
};

// DaemonKeys returns the top-level keys other than the lists. Each is also a flag.
std::vector<KeyHelp> DaemonKeys();
std::vector<KeyHelp> TierKeys(const TierType& type);
std::vector<KeyHelp> TenantKeys();

// Applies the defaults, then `file`, then `flags`. A later list replaces an earlier one. Every
// error is InvalidArgument. It creates nothing, and does not check whether the sizes fit this
// machine.
absl::StatusOr<Config> MakeConfig(const Settings& file, const Settings& flags);

// Returns YAML that reproduces the same Config.
std::string FormatConfig(const Config& config);

// Returns the name of a tier in messages, such as "tier 2 (disk)" for index 1.
std::string TierLabel(size_t index, const TierType& type);

}  // namespace kvloft
