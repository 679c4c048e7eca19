// The pool and the tiers below it with their counters, and the threads and the clock: what every
// part of the cache works on. Any thread may use it.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <utility>
#include <vector>

#include "common/clock.h"
#include "common/histogram.h"
#include "common/inflight_tracker.h"
#include "common/thread_pool.h"
#include "server/cache/feedback/access_tracker.h"
#include "server/cache/feedback/read_cost_model.h"
#include "server/cache/feedback/removal_reasons.h"
#include "server/cache/feedback/tier_admission.h"
#include "server/cache/reasons.h"
#include "server/cache/retention/retention.h"
#include "server/cache/tiering/patrol_queue.h"
#include "server/cache/tiering/suspect_chunks.h"
#include "server/cache/tiering/tier_guard.h"
#include "server/cache/tiering/timed_pins.h"
#include "server/tiers/pool/pool.h"
#include "server/tiers/tier.h"

namespace kvloft {

// See TierStats.
struct TierCounters {
  std::atomic<uint64_t> hit_tokens = 0;
  std::atomic<uint64_t> read_bytes = 0;
  std::atomic<uint64_t> written_bytes = 0;
  std::atomic<uint64_t> checksum_failures = 0;
  std::atomic<uint64_t> io_errors = 0;
  LatencyHistogram read_latency;
  LatencyHistogram write_latency;
};

struct TokenCounters {
  std::atomic<uint64_t> lookup = 0;
  std::atomic<uint64_t> hit = 0;
  ReasonCounts<Miss> missed;
};

// 0 is the pool, and the secondary tiers follow in order.
using Level = uint32_t;
inline constexpr Level kPoolLevel = 0;

struct Hierarchy {
  Hierarchy(Pool& pool, const std::vector<Tier*>& tiers, ThreadPool& workers, const Clock& clock,
            const std::vector<TierConfig>& configs, const RetentionConfig& retention_config,
            std::shared_ptr<const Clock> wall_clock)
      : pool(pool),
        tiers(tiers),
        workers(workers),
        clock(clock),
        counters(tiers.size() + 1),
        access_tracker(pool.arena().policy(), tiers.size() + 1),
        read_costs(tiers.size() + 1, clock),
        retention(pool, tiers, clock, retention_config, std::move(wall_clock)),
        timed_pins(pool, tiers, retention, clock) {
    for (size_t i = 0; i < tiers.size(); ++i) {
      guards.emplace_back(*tiers[i], configs.empty() ? TierConfig() : configs[i],
                          pool.memory().size(), clock);
      reaches.push_back(tiers[i]->State().reach);
      admissions.emplace_back(*tiers[i], i + 1, guards.back().config(), clock);
    }
  }

  Level end_level() const { return counters.size(); }
  Tier& tier(Level level) const { return *tiers[level - 1]; }
  TierScope reach(Level level) const { return reaches[level - 1]; }
  // A tier is read and written through its guard.
  TierGuard& guard(Level level) { return guards[level - 1]; }
  const TierGuard& guard(Level level) const { return guards[level - 1]; }

  // The first secondary tier from `level` on that holds the chunk and may be read, or end_level().
  Level FindBelowPool(const ChunkId& id, Level level = 1) const {
    while (level < end_level() && !(guard(level).readable() && tier(level).Contains(id))) ++level;
    return level;
  }

  // The same without peers, who may drop a chunk at any time and tell nobody.
  Level FindPinnableTier(const ChunkId& id) const {
    Level level = FindBelowPool(id);
    while (level < end_level() && reach(level) == TierScope::kPeers) {
      level = FindBelowPool(id, level + 1);
    }
    return level;
  }

  bool HeldByTierThatIsDown(const ChunkId& id) const {
    for (Level level = 1; level < end_level(); ++level) {
      if (!guard(level).readable() && tier(level).Contains(id)) return true;
    }
    return false;
  }

  void Touch(absl::Span<const ChunkId> chain, const Access& use, Segment standing) const {
    pool.arena().Touch(chain, use, standing);
    for (Tier* tier : tiers) tier->Touch(chain, use);
  }

  Pool& pool;
  const std::vector<Tier*> tiers;
  std::vector<TierScope> reaches;  // Of each of them.
  ThreadPool& workers;
  const Clock& clock;

  std::vector<TierCounters> counters;  // By level.
  AccessTracker access_tracker;
  ReadCostModel read_costs;
  std::deque<TierAdmission> admissions;  // In the order of `tiers`.
  Retention retention;
  TimedPins timed_pins;
  RemovalReasons removal_reasons;
  TokenCounters tokens;
  ReasonCounts<StoreDrop> dropped_stores;
  SuspectChunks suspects;
  std::atomic<bool> a_drive_is_away = false;  // TierSizes keeps it up to date.
  PatrolQueue patrol_queue;
  // Whatever will call back into the cache holds one of these.
  InflightTracker activity;
  std::deque<TierGuard> guards;
};

}  // namespace kvloft
