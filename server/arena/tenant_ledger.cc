#include "server/arena/tenant_ledger.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace kvloft {
namespace {

double Fullness(const Occupant& occupant) {
  return static_cast<double>(occupant.pages) /
         static_cast<double>(std::max<uint64_t>(occupant.quota_pages, 1));
}

}  // namespace

void Occupants::SetRules(std::shared_ptr<const Rules> rules) {
  rules_ = std::move(rules);
  for (Occupant& occupant : occupants_) occupant.quota_pages = QuotaPages(occupant.tenant);
}

Occupant& Occupants::For(NameTag tenant) {
  const auto [found, is_new] = numbers_.try_emplace(tenant, occupants_.size());
  if (is_new) {
    occupants_.push_back({.tenant = tenant,
                          .number = found->second,
                          .quota_pages = QuotaPages(tenant),
                          .ranking = Ranking::Create(policy_, QuotaPages(tenant))});
  }
  return occupants_[found->second];
}

bool Occupants::MayPin(const Occupant& occupant, uint64_t pages, uint64_t pinned_pages) const {
  const uint64_t left_pages = capacity_pages_ - (pinned_pages - occupant.pinned_pages);
  const bool halved = rules_->tenants.size() > 1 && occupant.pinned_pages > 0;
  return occupant.pinned_pages + pages <=
         std::min(occupant.quota_pages, halved ? left_pages / 2 : left_pages);
}

Occupant& Occupants::Payer(Occupant& asker) {
  Occupant* payer = &asker;
  double most = Fullness(asker);
  for (Occupant& other : occupants_) {
    if (other.pages == other.pinned_pages || Fullness(other) <= most) continue;
    payer = &other;
    most = Fullness(other);
  }
  return *payer;
}

uint64_t Occupants::QuotaPages(NameTag tenant) const {
  return std::llround(rules_->Of(tenant).share * static_cast<double>(capacity_pages_));
}

}  // namespace kvloft
