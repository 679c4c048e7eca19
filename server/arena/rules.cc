#include "server/arena/rules.h"

#include <algorithm>

namespace kvloft {
namespace {

// How far another daemon's clock may be ahead. Its chunks then live that much longer here.
constexpr absl::Duration kMaxSkew = absl::Minutes(1);

}  // namespace

const TenantRule& Rules::Of(NameTag tenant) const {
  const auto found = tenants.find(tenant);
  return found != tenants.end() ? found->second : others;
}

bool Rules::Expires() const {
  const auto expires = [](const TenantRule& rule) { return rule.ttl != absl::InfiniteDuration(); };
  return expires(others) ||
         std::ranges::any_of(tenants, [&](const auto& tenant) { return expires(tenant.second); });
}

Origin Rules::Stamp(NameTag tenant, NameTag name) const {
  const int64_t seconds = calendar != nullptr ? absl::ToUnixSeconds(calendar->Now()) : 0;
  return {tenant, name, purges->GenerationOf(tenant, name),
          static_cast<uint32_t>(std::clamp<int64_t>(seconds, 0, UINT32_MAX))};
}

Verdict Rules::Judge(const Origin& origin) const {
  const Verdict verdict = purges->Judge(origin);
  const absl::Duration ttl = Of(origin.tenant).ttl;
  if (verdict == Verdict::kPurged || ttl == absl::InfiniteDuration()) return verdict;
  const absl::Duration age = calendar->Now() - absl::FromUnixSeconds(origin.stored_at_seconds);
  if (age >= ttl) return Verdict::kExpired;
  return age < -kMaxSkew ? Verdict::kAhead : verdict;
}

}  // namespace kvloft
