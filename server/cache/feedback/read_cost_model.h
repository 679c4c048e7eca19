// How long the secondary tiers would take to read, and so how much of a hit is worth restoring. Any
// thread may call it, under a lock too.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "common/clock.h"
#include "common/mutex.h"
#include "server/policy/ghost_table.h"
#include "server/policy/restore_choice.h"
#include "server/policy/shards.h"
#include "server/tiers/tier.h"

namespace kvloft {

class Chain;
struct Hit;

// Levels are those of the Hierarchy.
class ReadCostModel {
 public:
  // How much may be asked of a tier at a time: by one load, and by all together.
  struct Limits {
    uint64_t window_bytes = 0;
    uint64_t window_chunks = 0;
    uint64_t reading_bytes = 0;
  };

  ReadCostModel(size_t levels, const Clock& clock) : clock_(clock), sources_(levels) {}

  void SetLimits(uint32_t level, const Limits& limits);
  ReadMeter::Read BeginRead(uint32_t level, const ChunkInfo& chunk);
  void EndRead(uint32_t level, const ChunkId& id, const ReadMeter::Read& read, bool delivered);

  // Lowers `hit.end` to the best of `boundaries`, and may fill `hit.probes`. The hit has every
  // chunk that any of the boundaries needs.
  void Shorten(const Chain& chain, uint32_t start, absl::Span<const uint32_t> boundaries,
               const PrefillCost& prefill, Hit& hit);
  // The hit's chunks are in their tiers' queues until they are read, or the result is let go of,
  // or they have gone unread for so long that their lease seems idle.
  std::shared_ptr<const void> Expect(const Chain& chain, const Hit& hit);

  // Once for each request. A chunk that two have computed afresh is worth a copy in the pool,
  // although a slow tier holds it. TakeWantedInPool says so once.
  void NoteTooSlow(const Chain& chain, const Hit& hit);
  bool TakeWantedInPool(const ChunkId& id);

  ReadSpeed Speed(uint32_t level) const;

 private:
  struct Queued {
    uint32_t size_bytes = 0;
    uint32_t expected = 0;  // By so many leases.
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
