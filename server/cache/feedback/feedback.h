// What the cache learns from its traffic. The read and write paths report to these parts, and their
// predictions steer eviction, admission and how much of a hit is restored. Any thread may use it.
#pragma once

#include <deque>

#include "server/cache/feedback/access_tracker.h"
#include "server/cache/feedback/engine_caches.h"
#include "server/cache/feedback/hit_accounting.h"
#include "server/cache/feedback/read_cost_model.h"
#include "server/cache/feedback/tier_admission.h"
#include "server/cache/stack/tier_stack.h"

namespace kvloft {

struct Feedback {
  Feedback(TierStack& tiers, bool has_tenants, const Clock& clock)
      : accesses(tiers.pool().arena().policy(), tiers.end_level()),
        engine_caches(tiers.pool().arena(), accesses),
        read_costs(tiers.end_level(), clock),
        accounting(tiers, has_tenants) {
    for (Level level = 1; level < tiers.end_level(); ++level) {
      admissions.emplace_back(tiers.tier(level), level, tiers.guard(level).config(), clock);
    }
  }

  TierAdmission& admission(Level level) { return admissions[level - 1]; }

  AccessTracker accesses;
  EngineCaches engine_caches;
  ReadCostModel read_costs;
  HitAccounting accounting;
  std::deque<TierAdmission> admissions;  // One for each secondary tier.
};

}  // namespace kvloft
