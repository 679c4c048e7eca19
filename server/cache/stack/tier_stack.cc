#include "server/cache/stack/tier_stack.h"

#include <algorithm>
#include <memory>

namespace kvloft {

TierStack::TierStack(Pool& pool, const std::vector<Tier*>& tiers,
                     const std::vector<TierConfig>& configs, const Clock& clock)
    : pool_(pool), counters_(tiers.size() + 1) {
  for (size_t i = 0; i < tiers.size(); ++i) {
    tiers_.emplace_back(*tiers[i], configs.empty() ? TierConfig() : configs[i],
                        pool.memory().size(), clock);
  }
}

TierState TierStack::StateAt(Level level) const {
  return level == kPoolLevel ? pool_.State() : tier(level).State();
}

Level TierStack::FindPinnableTier(const ChunkId& id) const {
  Level level = FindBelowPool(id);
  while (level < end_level() && !traits(level).can_pin) level = FindBelowPool(id, level + 1);
  return level;
}

bool TierStack::HeldByTierThatIsDown(const ChunkId& id) const {
  for (Level level = 1; level < end_level(); ++level) {
    if (!guard(level).readable() && tier(level).Contains(id)) return true;
  }
  return false;
}

bool TierStack::AnyTierWritable() const {
  return std::ranges::any_of(tiers_, [](const SecondaryTier& each) {
    return !each.guard.config().read_only && each.guard.writable();
  });
}

std::optional<Origin> TierStack::FindOrigin(const ChunkId& id) const {
  if (const Pin pin = pool_.arena().Find(id)) return pin.chunk().origin;
  for (Level level = 1; level < end_level(); ++level) {
    if (!traits(level).serves_peers || !guard(level).readable()) continue;
    if (const std::unique_ptr<TierPin> pin = tier(level).TryPin(id)) return pin->origin();
  }
  return std::nullopt;
}

Level TierStack::FirstLevelWithoutIndex() const {
  Level level = 1;
  while (level < end_level() && traits(level).has_index) ++level;
  return level;
}

void TierStack::Touch(absl::Span<const ChunkId> chain, const Access& access,
                      Segment segment) const {
  pool_.arena().Touch(chain, access, segment);
  for (const SecondaryTier& each : tiers_) each.tier.Touch(chain, access);
}

}  // namespace kvloft
