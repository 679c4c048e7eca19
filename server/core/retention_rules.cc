#include "server/core/retention_rules.h"

#include <algorithm>
#include <utility>

namespace kvloft {
namespace {

Origin Restate(Origin origin, const PurgeLedger& from, const PurgeLedger& to) {
  if (&from == &to) return origin;
  const Liveness verdict = from.Judge(origin);
  origin.generation = to.GenerationOf(origin.tenant, origin.name);
  if (verdict != Liveness::kLive) origin.generation.era = UINT32_MAX;  // No ledger reaches it.
  return origin;
}

}  // namespace

const TenantRule& RetentionRules::Of(NameTag tenant) const {
  const auto found = tenants.find(tenant);
  return found != tenants.end() ? found->second : others;
}

bool RetentionRules::Expires() const {
  const auto expires = [](const TenantRule& rule) { return rule.ttl != absl::InfiniteDuration(); };
  return expires(others) ||
         std::ranges::any_of(tenants, [&](const auto& tenant) { return expires(tenant.second); });
}

Origin RetentionRules::NewOrigin(NameTag tenant, NameTag name) const {
  const int64_t seconds = ttl_clock != nullptr ? absl::ToUnixSeconds(ttl_clock->Now()) : 0;
  return {tenant, name, purges->GenerationOf(tenant, name),
          static_cast<uint32_t>(std::clamp<int64_t>(seconds, 0, UINT32_MAX))};
}

absl::Duration RetentionRules::LifeLeft(const Origin& origin) const {
  const absl::Duration ttl = Of(origin.tenant).ttl;
  if (ttl == absl::InfiniteDuration()) return ttl;
  return ttl - ttl_clock->AgeOf(absl::FromUnixSeconds(origin.stored_at_seconds), ttl).at_most;
}

Liveness RetentionRules::Judge(const Origin& origin) const {
  const Liveness verdict = purges->Judge(origin);
  const absl::Duration ttl = Of(origin.tenant).ttl;
  if (verdict == Liveness::kPurged || ttl == absl::InfiniteDuration()) return verdict;
  const TtlClock::Age age = ttl_clock->AgeOf(absl::FromUnixSeconds(origin.stored_at_seconds), ttl);
  if (age.at_most < ttl && age.at_most >= -TtlClock::kMaxSkew) return verdict;
  // If the chunk was still alive when the clock was last set, it has expired by ageing and not by
  // that step.
  const bool ran_out = age.at_most >= ttl && age.at_most - age.setting_lasted < ttl;
  if (!age.trusted && !ran_out && verdict == Liveness::kLive) return Liveness::kClockInDoubt;
  // After a step back of this daemon's clock, a chunk that it takes for expired may be live for the
  // others. One from their future is not.
  const bool may_be_live = age.by_clock < ttl && age.by_clock >= -TtlClock::kMaxSkew;
  return age.at_most < ttl || may_be_live ? Liveness::kAhead : Liveness::kExpired;
}

RetentionRules RetentionRules::For(std::shared_ptr<const PurgeLedger> ledger_of_place) const {
  RetentionRules rules = *this;
  rules.pool_purges = std::exchange(rules.purges, std::move(ledger_of_place));
  return rules;
}

Origin RetentionRules::FromPool(const Origin& origin) const {
  return pool_purges != nullptr ? Restate(origin, *pool_purges, *purges) : origin;
}

Origin RetentionRules::ToPool(const Origin& origin) const {
  return pool_purges != nullptr ? Restate(origin, *purges, *pool_purges) : origin;
}

}  // namespace kvloft
