#include "server/config/retention_schema.h"

#include <algorithm>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "common/status.h"
#include "server/access/caller.h"
#include "server/config/suggestion.h"
#include "server/config/values.h"

namespace kvloft {
namespace {

// A chunk's age is recorded in whole seconds.
constexpr absl::Duration kShortestTtl = absl::Seconds(2);

absl::Status CheckQuota(const Quota& quota, const TenantOptions& tenant,
                        const std::vector<std::string>& tiers) {
  if (std::ranges::count(tenant.quotas, quota.tier, &Quota::tier) > 1) {
    return InvalidArgument("there are two for ", quota.tier.empty() ? "every tier" : quota.tier,
                           "; remove one");
  }
  if (quota.tier.empty() || std::ranges::count(tiers, quota.tier) > 0) return absl::OkStatus();
  return InvalidArgument("no tier that holds chunks is named '", quota.tier, "'; ",
                         Suggest(quota.tier, tiers));
}

}  // namespace

absl::StatusOr<absl::Duration> ReadTtl(const std::string& text) {
  if (absl::EqualsIgnoreCase(text, "off")) return absl::InfiniteDuration();
  absl::StatusOr<absl::Duration> ttl = ReadDuration(text);
  if (ttl.ok() && *ttl >= kShortestTtl) return ttl;
  return InvalidArgument("'", text, "' is no time of at least ", absl::FormatDuration(kShortestTtl),
                         "; write it like 30m, 24h or 7d, or off");
}

absl::StatusOr<Quota> ReadQuota(const std::string& text) {
  Quota quota;
  absl::string_view amount = text;
  if (const size_t colon = text.find(':'); colon != std::string::npos) {
    quota.tier = text.substr(0, colon);
    amount.remove_prefix(colon + 1);
  }
  if (absl::ConsumeSuffix(&amount, "%")) {
    if (absl::SimpleAtod(amount, &quota.percent) && quota.percent > 0 && quota.percent <= 100) {
      return quota;
    }
  } else if (const auto size_bytes = ReadCapacity(std::string(amount)); size_bytes.ok()) {
    quota.size_bytes = *size_bytes;
    return quota;
  }
  return InvalidArgument("'", text, "' is no part of a tier; write it like 25% for every tier, or ",
                         "like memory:8GiB for one");
}

std::string FormatTtl(absl::Duration ttl) {
  return ttl == absl::InfiniteDuration() ? "off" : absl::FormatDuration(ttl);
}

std::string FormatQuota(const Quota& quota) {
  return absl::StrCat(
      quota.tier, quota.tier.empty() ? "" : ":",
      quota.size_bytes > 0 ? ExactSize(quota.size_bytes) : absl::StrCat(quota.percent, "%"));
}

absl::Status CheckQuotas(const Config& config) {
  std::vector<std::string> tiers = {"memory"};
  for (const TierConfig& tier : config.tiers) {
    if (tier.type->traits.stores_chunks) tiers.push_back(tier.name);
  }
  for (const TenantOptions& tenant : config.access.tenants) {
    for (const Quota& quota : tenant.quotas) {
      KVLOFT_RETURN_IF_ERROR(WithContext(absl::StrCat("tenant '", tenant.name, "': quota"),
                                         CheckQuota(quota, tenant, tiers)));
    }
  }
  return absl::OkStatus();
}

RetentionConfig RetentionOf(const Config& config) {
  RetentionConfig retention{.ttl = config.ttl};
  const std::vector<TenantOptions>& tenants = config.access.tenants;
  for (const TenantOptions& tenant : tenants) {
    retention.tenants.push_back({tenant.name, tenant.ttl, tenant.quotas});
  }
  if (!tenants.empty() && std::ranges::count(tenants, kDefaultTenant, &TenantOptions::name) == 0) {
    retention.tenants.push_back({.name = kDefaultTenant});
  }
  return retention;
}

}  // namespace kvloft
