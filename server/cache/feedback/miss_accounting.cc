#include "server/cache/feedback/miss_accounting.h"

#include <array>
#include <optional>

namespace kvloft {
namespace {

// Why no tier serves this position, although its chunks were stored.
Miss WhyGone(const Hierarchy& hierarchy, const Chain& chain, uint32_t position) {
  for (const ChunkId& id : chain.ids().subspan(chain.Index(position, 0), chain.space().groups())) {
    if (const std::optional<Miss> ending = hierarchy.removal_reasons.Of(id)) return *ending;
    if (hierarchy.retention.has_tenants() &&
        (hierarchy.pool.arena().Contains(id) ||
         hierarchy.FindPinnableTier(id) < hierarchy.end_level())) {
      return Miss::kOverQuota;
    }
  }
  // Nobody knows what a closed drive holds, and it has a part of nearly every prompt.
  return hierarchy.a_drive_is_away ? Miss::kTierDown : Miss::kEvicted;
}

// How many positions in a row, from this one on, a tier holds that is down.
uint32_t Withheld(const Hierarchy& hierarchy, const Chain& chain, uint32_t position) {
  uint32_t end = position;
  while (end < chain.positions() &&
         hierarchy.HeldByTierThatIsDown(chain.ids()[chain.Index(end, 0)])) {
    ++end;
  }
  return end - position;
}

}  // namespace

void CountLookup(Hierarchy& hierarchy, const Namespace& space, uint64_t tokens) {
  hierarchy.tokens.lookup += tokens;
  space.tokens().lookup += tokens;
}

void CountMiss(Hierarchy& hierarchy, const Namespace& space, Miss reason, uint64_t tokens) {
  if (tokens == 0) return;
  hierarchy.tokens.missed.Add(reason, tokens);
  space.tokens().missed.Add(reason, tokens);
}

void CountMisses(Hierarchy& hierarchy, const Chain& chain, const Hit& hit,
                 absl::Span<const Fate> fates) {
  const auto count = [&](Miss reason, uint64_t chunks) {
    CountMiss(hierarchy, chain.space(), reason, chunks * chain.space().spec().chunk_tokens);
  };
  count(Miss::kTooSlow, hit.held_end - hit.end);
  count(Miss::kIncomplete, hit.partial_end - hit.held_end);
  if (fates.empty()) return;
  const uint32_t withheld = Withheld(hierarchy, chain, hit.partial_end);
  count(Miss::kTierDown, withheld);
  // What was stored behind the first gap may well be held, and is missed for the gap's reason.
  std::array<uint32_t, kFates> by_fate{};
  for (const Fate fate : fates.subspan(withheld)) {
    ++by_fate[static_cast<size_t>(fate == Fate::kStored ? fates.front() : fate)];
  }
  for (size_t fate = 0; fate < kFates; ++fate) {
    const bool gone = static_cast<Fate>(fate) == Fate::kStored && by_fate[fate] > 0;
    count(gone ? WhyGone(hierarchy, chain, hit.partial_end) : static_cast<Miss>(fate),
          by_fate[fate]);
  }
}

}  // namespace kvloft
