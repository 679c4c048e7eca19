#include "server/arena/tenant_ledger.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace kvloft {
namespace {

double Fullness(const TenantState& tenant_state) {
  return static_cast<double>(tenant_state.pages) /
         static_cast<double>(std::max<uint64_t>(tenant_state.quota_pages, 1));
}

}  // namespace

void TenantLedger::SetRules(std::shared_ptr<const RetentionRules> rules) {
  rules_ = std::move(rules);
  for (TenantState& tenant_state : tenants_)
    tenant_state.quota_pages = QuotaPages(tenant_state.tenant);
}

TenantState& TenantLedger::For(NameTag tenant) {
  const auto [found, is_new] = numbers_.try_emplace(tenant, tenants_.size());
  if (is_new) {
    tenants_.push_back({.tenant = tenant,
                        .number = found->second,
                        .quota_pages = QuotaPages(tenant),
                        .eviction_order = EvictionOrder::Create(policy_, QuotaPages(tenant))});
  }
  return tenants_[found->second];
}

bool TenantLedger::MayPin(const TenantState& tenant_state, uint64_t pages,
                          uint64_t pinned_pages) const {
  const uint64_t left_pages = capacity_pages_ - (pinned_pages - tenant_state.pinned_pages);
  const bool halved = rules_->tenants.size() > 1 && tenant_state.pinned_pages > 0;
  return tenant_state.pinned_pages + pages <=
         std::min(tenant_state.quota_pages, halved ? left_pages / 2 : left_pages);
}

TenantState& TenantLedger::VictimTenant(TenantState& requester) {
  TenantState* victim = &requester;
  double most = Fullness(requester);
  for (TenantState& other : tenants_) {
    if (other.pages == other.pinned_pages || Fullness(other) <= most) continue;
    victim = &other;
    most = Fullness(other);
  }
  return *victim;
}

uint64_t TenantLedger::QuotaPages(NameTag tenant) const {
  return std::llround(rules_->Of(tenant).share * static_cast<double>(capacity_pages_));
}

}  // namespace kvloft
