// Counts the tokens that requests look up, and gives each either a hit or one reason for its miss.
// Every count goes to the namespace and to the daemon's total. Any thread may call it.
#pragma once

#include <cstdint>

#include "absl/types/span.h"
#include "server/cache/feedback/removal_reasons.h"
#include "server/cache/model/chain.h"
#include "server/cache/model/hit.h"
#include "server/cache/stack/tier_stack.h"
#include "server/policy/reuse_predictor.h"

namespace kvloft {

class HitAccounting {
 public:
  HitAccounting(TierStack& tiers, bool has_tenants) : tiers_(tiers), has_tenants_(has_tenants) {}

  void CountLookup(const Namespace& space, uint64_t tokens);
  void CountHit(const Namespace& space, Level level, uint64_t tokens);
  void CountMiss(const Namespace& space, Miss reason, uint64_t tokens);
  // Counts every position beyond the hit. `fates` are those of AccessTracker::Request.
  void CountMisses(const Chain& chain, const Hit& hit, absl::Span<const Fate> fates);

  RemovalReasons& removal_reasons() { return removal_reasons_; }
  const TokenCounters& totals() const { return totals_; }

 private:
  Miss WhyGone(const Chain& chain, uint32_t position) const;
  bool DriveIsOutOfService() const;
  uint32_t PositionsOnTierThatIsDown(const Chain& chain, uint32_t position) const;

  TierStack& tiers_;
  const bool has_tenants_;
  TokenCounters totals_;
  RemovalReasons removal_reasons_;
};

}  // namespace kvloft
