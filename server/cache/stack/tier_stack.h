// The pool and the secondary tiers below it, in the order in which a lookup searches them. Any
// thread may call it, also with a lock held.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "common/clock.h"
#include "common/histogram.h"
#include "server/cache/model/level.h"
#include "server/cache/stack/tier_guard.h"
#include "server/tiers/pool/pool.h"
#include "server/tiers/tier.h"

namespace kvloft {

// TierStats explains the fields.
struct TierCounters {
  std::atomic<uint64_t> hit_tokens = 0;
  std::atomic<uint64_t> read_bytes = 0;
  std::atomic<uint64_t> written_bytes = 0;
  std::atomic<uint64_t> offered_bytes = 0;
  std::atomic<uint64_t> checksum_failures = 0;
  std::atomic<uint64_t> io_errors = 0;
  LatencyHistogram read_latency;
  LatencyHistogram write_latency;
};

class TierStack {
 public:
  // `configs` has one entry for each tier, or none, and then the tiers have no deadline.
  TierStack(Pool& pool, const std::vector<Tier*>& tiers, const std::vector<TierConfig>& configs,
            const Clock& clock);

  Pool& pool() const { return pool_; }
  // One past the last tier. The searches below return it for "nowhere".
  Level end_level() const { return counters_.size(); }

  // These take any level, that of the pool included.
  TierCounters& counters(Level level) { return counters_[level]; }
  const TierCounters& counters(Level level) const { return counters_[level]; }
  TierState StateAt(Level level) const;

  // These take the level of a secondary tier. Reads and writes go through its guard.
  Tier& tier(Level level) const { return tiers_[level - 1].tier; }
  const TierTraits& traits(Level level) const { return tiers_[level - 1].traits; }
  TierGuard& guard(Level level) { return tiers_[level - 1].guard; }
  const TierGuard& guard(Level level) const { return tiers_[level - 1].guard; }

  // The first secondary tier from `level` on that has the chunk and may be read.
  Level FindBelowPool(const ChunkId& id, Level level = 1) const {
    while (level < end_level() && !(guard(level).readable() && tier(level).Contains(id))) ++level;
    return level;
  }
  // The same, among the tiers that can pin the chunk.
  Level FindPinnableTier(const ChunkId& id) const;
  bool HeldByTierThatIsDown(const ChunkId& id) const;
  // Whether some secondary tier takes writes now.
  bool AnyTierWritable() const;
  // The origin of a live copy, if the pool has one, or a readable tier that knows its origins.
  std::optional<Origin> FindOrigin(const ChunkId& id) const;
  // The first tier that a lookup has to ask over the network, which is that of the peers.
  Level FirstLevelWithoutIndex() const;

  // Marks a chain, given head first, as just used in the pool and in every tier.
  void Touch(absl::Span<const ChunkId> chain, const Access& access, Segment segment) const;

 private:
  struct SecondaryTier {
    SecondaryTier(Tier& tier, const TierConfig& config, uint64_t pool_bytes, const Clock& clock)
        : tier(tier), traits(tier.State().traits), guard(tier, config, pool_bytes, clock) {}

    Tier& tier;
    const TierTraits traits;
    TierGuard guard;
  };

  Pool& pool_;
  std::vector<TierCounters> counters_;  // By level.
  std::deque<SecondaryTier> tiers_;
};

}  // namespace kvloft
