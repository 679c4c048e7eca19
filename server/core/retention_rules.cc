#include "server/core/retention_rules.h"

#include <algorithm>
#include <utility>

namespace kvloft {
namespace {

Origin Restate(Origin origin, const PurgeLedger& from, const PurgeLedger& to) {
  if (&from == &to) return origin;
  const Verdict verdict = from.Judge(origin);
  origin.generation = to.GenerationOf(origin.tenant, origin.name);
  if (verdict != Verdict::kLive) origin.generation.era = UINT32_MAX;  // No ledger reaches it.
  return origin;
}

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

absl::Duration Rules::LifeLeft(const Origin& origin) const {
  const absl::Duration ttl = Of(origin.tenant).ttl;
  if (ttl == absl::InfiniteDuration()) return ttl;
  return ttl - calendar->AgeOf(absl::FromUnixSeconds(origin.stored_at_seconds), ttl).at_most;
}

Verdict Rules::Judge(const Origin& origin) const {
  const Verdict verdict = purges->Judge(origin);
  const absl::Duration ttl = Of(origin.tenant).ttl;
  if (verdict == Verdict::kPurged || ttl == absl::InfiniteDuration()) return verdict;
  const Calendar::Age age = calendar->AgeOf(absl::FromUnixSeconds(origin.stored_at_seconds), ttl);
  // After a step back of this daemon's clock, a chunk that it takes for expired may be live for the
  // others. One from their future is not.
  if (age.at_most >= ttl) {
    const bool may_be_live = age.by_clock < ttl && age.by_clock >= -Calendar::kMaxSkew;
    return may_be_live ? Verdict::kAhead : Verdict::kExpired;
  }
  return age.at_most < -Calendar::kMaxSkew ? Verdict::kAhead : verdict;
}

Rules Rules::For(std::shared_ptr<const PurgeLedger> ledger_of_place) const {
  Rules rules = *this;
  rules.pool_purges = std::exchange(rules.purges, std::move(ledger_of_place));
  return rules;
}

Origin Rules::FromPool(const Origin& origin) const {
  return pool_purges != nullptr ? Restate(origin, *pool_purges, *purges) : origin;
}

Origin Rules::ToPool(const Origin& origin) const {
  return pool_purges != nullptr ? Restate(origin, *purges, *pool_purges) : origin;
}

}  // namespace kvloft
