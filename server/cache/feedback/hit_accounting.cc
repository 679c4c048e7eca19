#include "server/cache/feedback/hit_accounting.h"

#include <algorithm>
#include <array>
#include <optional>

namespace kvloft {

void HitAccounting::CountLookup(const Namespace& space, uint64_t tokens) {
  totals_.lookup += tokens;
  space.tokens().lookup += tokens;
}

void HitAccounting::CountHit(const Namespace& space, Level level, uint64_t tokens) {
  totals_.hit += tokens;
  tiers_.counters(level).hit_tokens += tokens;
  space.tokens().hit += tokens;
}

void HitAccounting::CountMiss(const Namespace& space, Miss reason, uint64_t tokens) {
  if (tokens == 0) return;
  totals_.missed.Add(reason, tokens);
  space.tokens().missed.Add(reason, tokens);
}

void HitAccounting::CountMisses(const Chain& chain, const Hit& hit, absl::Span<const Fate> fates) {
  const auto count = [&](Miss reason, uint64_t chunks) {
    CountMiss(chain.space(), reason, chunks * chain.space().spec().chunk_tokens);
  };
  count(Miss::kTooSlow, hit.held_end - hit.end);
  count(Miss::kIncomplete, hit.partial_end - hit.held_end);
  if (fates.empty()) return;
  const uint32_t unreachable = PositionsOnTierThatIsDown(chain, hit.partial_end);
  count(Miss::kTierDown, unreachable);
  // A chunk that was stored behind the first gap may well still be cached. It is useless without
  // the chunk in the gap, so it is missed for the same reason as that one.
  std::array<uint32_t, kFates> by_fate{};
  for (const Fate fate : fates.subspan(unreachable)) {
    ++by_fate[static_cast<size_t>(fate == Fate::kStored ? fates.front() : fate)];
  }
  for (size_t fate = 0; fate < kFates; ++fate) {
    if (by_fate[fate] == 0) continue;
    auto reason = static_cast<Miss>(fate);
    if (reason == Miss::kEvicted || reason == Miss::kOnEngine) {
      const Miss gone = WhyGone(chain, hit.partial_end);
      if (gone != Miss::kEvicted) reason = gone;
    }
    count(reason, by_fate[fate]);
  }
}

// Why no tier serves this position, although its chunks were stored.
Miss HitAccounting::WhyGone(const Chain& chain, uint32_t position) const {
  for (const ChunkId& id : chain.ids().subspan(chain.Index(position, 0), chain.space().groups())) {
    if (const std::optional<Miss> reason = removal_reasons_.Of(id)) return *reason;
    // The chunk is there, so the lookup must have been refused a pin on it.
    if (has_tenants_ &&
        (tiers_.pool().arena().Contains(id) || tiers_.FindPinnableTier(id) < tiers_.end_level())) {
      return Miss::kOverQuota;
    }
  }
  // The index of a drive that is out of service is unknown. Chunks are spread over the drives, so
  // it has a part of nearly every prompt.
  return DriveIsOutOfService() ? Miss::kTierDown : Miss::kEvicted;
}

bool HitAccounting::DriveIsOutOfService() const {
  for (Level level = 1; level < tiers_.end_level(); ++level) {
    if (tiers_.traits(level).source != HitSource::kDisk) continue;
    if (!std::ranges::all_of(tiers_.StateAt(level).drives, &DriveState::in_service)) return true;
  }
  return false;
}

// Counts consecutive positions, from `position` on.
uint32_t HitAccounting::PositionsOnTierThatIsDown(const Chain& chain, uint32_t position) const {
  uint32_t end = position;
  while (end < chain.positions() && tiers_.HeldByTierThatIsDown(chain.ids()[chain.Index(end, 0)])) {
    ++end;
  }
  return end - position;
}

}  // namespace kvloft
