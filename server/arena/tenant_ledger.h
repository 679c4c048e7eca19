// Accounts for the tenants that share one arena: how much each holds and pins, and whose chunk to
// evict next. Each tenant has its own eviction order, so one tenant's traffic never reorders
// another's chunks. Not thread-safe.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>

#include "absl/container/flat_hash_map.h"
#include "server/arena/entry.h"
#include "server/core/retention_rules.h"
#include "server/policy/eviction_order.h"
#include "server/policy/lru.h"

namespace kvloft {

struct TenantState {
  bool OnProbation(const ArenaEntry& entry) const {
    return entry.holding != Holding::kHeld && probation.Contains(entry);
  }

  NameTag tenant = 0;
  uint32_t number = 0;
  uint64_t quota_pages = 0;
  // It has all of the tenant's entries. Unpublished ones are always pinned, so they are never
  // chosen.
  std::unique_ptr<EvictionOrder> eviction_order;
  Lru<ArenaEntry, &ArenaEntry::list_link> probation;
  Lru<ArenaEntry, &ArenaEntry::list_link> held;
  uint64_t pages = 0;
  uint64_t pinned_pages = 0;
  uint64_t probation_pages = 0;
  uint64_t spared_pages = 0;  // See Arena::AwaitWrite. It includes those that are gone by now.
};

class TenantLedger {
 public:
  TenantLedger(uint64_t capacity_pages, Policy policy)
      : capacity_pages_(capacity_pages), policy_(policy) {}

  void SetRules(std::shared_ptr<const RetentionRules> rules);

  // Adds the tenant if it is new.
  TenantState& For(NameTag tenant);
  TenantState& Of(const ArenaEntry& entry) { return tenants_[entry.tenant_number]; }
  const std::deque<TenantState>& all() const { return tenants_; }

  // Whether the tenant may pin `pages` more, given that all tenants together pin `pinned_pages`.
  // The limit is its quota and, if there are several tenants, half of what the others leave
  // unpinned. Its first pinned chunk may exceed that half.
  bool MayPin(const TenantState& tenant_state, uint64_t pages, uint64_t pinned_pages) const;
  // Picks the tenant to evict from so that `requester` gets space. It is the one with unpinned
  // chunks that has used the largest part of its quota, or else the requester. It is never one that
  // has used a smaller part than the requester.
  TenantState& VictimTenant(TenantState& requester);

 private:
  uint64_t QuotaPages(NameTag tenant) const;

  const uint64_t capacity_pages_;
  const Policy policy_;
  std::shared_ptr<const RetentionRules> rules_ = std::make_shared<RetentionRules>();
  std::deque<TenantState> tenants_;
  absl::flat_hash_map<NameTag, uint32_t> numbers_;
};

}  // namespace kvloft
