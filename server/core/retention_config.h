// How long chunks may be kept, and how much of each tier a tenant may fill.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"

namespace kvloft {

struct Quota {
  std::string tier;  // Empty for every tier that no other quota names.
  // One of these is 0.
  double percent = 0;
  uint64_t size_bytes = 0;
};

struct TenantRetention {
  std::string name;
  std::optional<absl::Duration> ttl;
  std::vector<Quota> quotas;
};

struct RetentionConfig {
  absl::Duration ttl = absl::InfiniteDuration();
  // All that are configured, with rules of their own or without.
  std::vector<TenantRetention> tenants;
};

}  // namespace kvloft
