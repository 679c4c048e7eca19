// Estimates how long the secondary tiers would take to deliver a hit, from their measured speed and
// their queues, and so how much of the hit is quicker to restore than to compute. Any thread may
// call it, also with a lock held.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "common/clock.h"
#include "common/mutex.h"
#include "server/cache/model/chain.h"
#include "server/cache/model/hit.h"
#include "server/policy/ghost_table.h"
#include "server/policy/restore_choice.h"
#include "server/policy/shards.h"
#include "server/tiers/tier.h"

namespace kvloft {

class ReadCostModel {
 public:
  // How much may be asked of a tier at a time: by one load, and by all together.
  struct Limits {
    uint64_t window_bytes = 0;
    uint64_t window_chunks = 0;
    uint64_t reading_bytes = 0;
  };

  // Counts a lease's chunks as queued at their tiers, so that other lookups see the load coming.
  // That ends when a chunk has been read, when this is destroyed, or when the lease has been idle
  // too long.
  class ExpectedReads {
   public:
    ExpectedReads(ReadCostModel& model, const Chain& chain, const Hit& hit);
    ExpectedReads(const ExpectedReads&) = delete;
    ExpectedReads& operator=(const ExpectedReads&) = delete;
    ~ExpectedReads();

   private:
    ReadCostModel& model_;
    std::vector<std::pair<Level, uint64_t>> chunks_;  // Each by the hash of its id.
  };

  ReadCostModel(size_t levels, const Clock& clock) : clock_(clock), sources_(levels) {}

  void SetLimits(uint32_t level, const Limits& limits);
  ReadMeter::Read BeginRead(uint32_t level, const ChunkInfo& chunk);
  void EndRead(uint32_t level, const ChunkId& id, const ReadMeter::Read& read, bool delivered);

  // Lowers `hit.end` to the best of `boundaries`, and may fill `hit.probes`. The hit has every
  // chunk that any of the boundaries needs.
  void Shorten(const Chain& chain, uint32_t start, absl::Span<const uint32_t> boundaries,
               const PrefillCost& prefill, Hit& hit);

  // Called once for each request. A chunk that two requests have recomputed because its tier is too
  // slow deserves a copy in the pool. TakeWantedInPool then returns true for it, once.
  void RecordTooSlow(const Chain& chain, const Hit& hit);
  bool TakeWantedInPool(const ChunkId& id);

  ReadSpeed Speed(uint32_t level) const;

 private:
  struct Queued {
    uint32_t size_bytes = 0;
    uint32_t expected = 0;  // The number of leases that expect it.
    bool reading = false;
    absl::Time expected_until = absl::InfinitePast();
  };
  struct Source {
    Queued& Enqueue(uint64_t hash, uint32_t size_bytes);
    void Dequeue(uint64_t hash, bool was_read);
    void DropIdle(absl::Time now);
    ReadSpeed Speed(absl::Time now) const;

    Limits limits;
    ReadMeter meter;
    Shards<absl::flat_hash_map<uint64_t, Queued>> queue;  // By the hash of the id.
    uint64_t queued_bytes = 0;
    absl::Time next_drop = absl::InfinitePast();
  };

  void AddProbe(uint32_t level, const Chain& chain, Hit& hit) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Clock& clock_;
  mutable Mutex mutex_;
  std::vector<Source> sources_ ABSL_GUARDED_BY(mutex_);  // By level. The pool's is not used.
  GhostTable too_slow_ ABSL_GUARDED_BY(mutex_);
  std::atomic<bool> any_too_slow_ = false;
};

}  // namespace kvloft
