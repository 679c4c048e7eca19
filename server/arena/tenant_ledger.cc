#include "server/arena/tenant_ledger.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace kvloft {
namespace {

double Fullness(const TenantState& occupant) {
  return static_cast<double>(occupant.pages) /
         static_cast<double>(std::max<uint64_t>(occupant.quota_pages, 1));
}

}  // namespace

void TenantLedger::SetRules(std::shared_ptr<const RetentionRules> rules) {
  rules_ = std::move(rules);
  for (TenantState& occupant : tenants_) occupant.quota_pages = QuotaPages(occupant.tenant);
}

TenantState& TenantLedger::For(NameTag tenant) {
  const auto [found, is_new] = numbers_.try_emplace(tenant, tenants_.size());
  if (is_new) {
    tenants_.push_back({.tenant = tenant,
                        .number = found->second,
                        .quota_pages = QuotaPages(tenant),
                        .ranking = EvictionOrder::Create(policy_, QuotaPages(tenant))});
  }
  return tenants_[found->second];
}

bool TenantLedger::MayPin(const TenantState& occupant, uint64_t pages,
                          uint64_t pinned_pages) const {
  const uint64_t left_pages = capacity_pages_ - (pinned_pages - occupant.pinned_pages);
  const bool halved = rules_->tenants.size() > 1 && occupant.pinned_pages > 0;
  return occupant.pinned_pages + pages <=
         std::min(occupant.quota_pages, halved ? left_pages / 2 : left_pages);
}

TenantState& TenantLedger::VictimTenant(TenantState& asker) {
  TenantState* payer = &asker;
  double most = Fullness(asker);
  for (TenantState& other : tenants_) {
    if (other.pages == other.pinned_pages || Fullness(other) <= most) continue;
    payer = &other;
    most = Fullness(other);
  }
  return *payer;
}

uint64_t TenantLedger::QuotaPages(NameTag tenant) const {
  return std::llround(rules_->Of(tenant).share * static_cast<double>(capacity_pages_));
}

}  // namespace kvloft
