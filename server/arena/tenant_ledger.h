// The tenants that share one arena: how much each holds and pins, and who must make room. Each
// ranks its own chunks, so one tenant's traffic never reorders another's. Not thread-safe.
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
  NameTag tenant = 0;
  uint32_t number = 0;
  uint64_t quota_pages = 0;
  // Of all its entries. Those that are not published are pinned, so never victims.
  std::unique_ptr<EvictionOrder> ranking;
  Lru<ArenaEntry, &ArenaEntry::probation_rank> probation;
  uint64_t pages = 0;
  uint64_t pinned_pages = 0;
  uint64_t probation_pages = 0;
};

class TenantLedger {
 public:
  TenantLedger(uint64_t capacity_pages, Policy policy)
      : capacity_pages_(capacity_pages), policy_(policy) {}

  void SetRules(std::shared_ptr<const RetentionRules> rules);

  // Adds the tenant if it is new.
  TenantState& For(NameTag tenant);
  TenantState& Of(const ArenaEntry& entry) { return tenants_[entry.occupant]; }
  const std::deque<TenantState>& all() const { return tenants_; }

  // Whether the occupant may pin this much more while all together pin `pinned_pages`: within its
  // quota and, among several tenants, half of what the others leave. One chunk may pass that half.
  bool MayPin(const TenantState& occupant, uint64_t pages, uint64_t pinned_pages) const;
  // Who gives up a chunk so that `asker` gets room: whoever has used the most of its quota, and
  // never one that has used less of it than the asker has.
  TenantState& VictimTenant(TenantState& asker);

 private:
  uint64_t QuotaPages(NameTag tenant) const;

  const uint64_t capacity_pages_;
  const Policy policy_;
  std::shared_ptr<const RetentionRules> rules_ = std::make_shared<RetentionRules>();
  std::deque<TenantState> tenants_;
  absl::flat_hash_map<NameTag, uint32_t> numbers_;
};

}  // namespace kvloft
