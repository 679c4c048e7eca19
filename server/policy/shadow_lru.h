// Simulates LRU beside another policy on a sample of one tier's chunks, and limits how far that
// policy may depart from LRU. Not thread-safe.
//
// The simulated cache is always as large as what the tier holds. So for each ghost, which is a
// chunk that LRU would have and the tier has evicted, the tier holds a chunk that LRU would have
// evicted. A hit on such a chunk is a win for the policy, and the return of a ghost is a loss. The
// ghosts are what the policy can still lose, and their size is limited by its lead: its wins less
// its losses. A policy that keeps winning is soon free, and one that loses becomes LRU.
#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/container/flat_hash_map.h"
#include "absl/container/node_hash_map.h"
#include "common/memory_budget.h"
#include "server/policy/eviction_order.h"
#include "server/policy/forecast.h"
#include "server/policy/lru.h"

namespace kvloft {

class ShadowLru {
 public:
  // These mirror EvictionOrder. All but Add ignore a chunk that was not added.
  void Add(const EvictionNode& chunk, uint64_t hash, Tick now);
  void Touch(const EvictionNode& chunk, Tick now);
  void Evict(const EvictionNode& chunk);
  void Remove(const EvictionNode& chunk);

  // Cancels the policy's lead, for when the traffic on which it was won has ended.
  void ForgetWins();

  // The policy may evict only chunks whose last use was at or before this tick.
  Tick LatestEvictable() const;

 private:
  struct Entry {
    LruLink<Entry> link;
    uint64_t hash = 0;
    // It is null for a ghost.
    const EvictionNode* chunk = nullptr;
    Tick last_use = 0;
    uint32_t size = 0;
  };

  bool IsSampled(uint64_t hash) const;
  bool HasRoom();
  void HalveSample();
  void AddToLead(double size);
  void Lose(double size);
  void Trim();
  void Erase(Entry& entry);

  absl::node_hash_map<uint64_t, Entry> entries_;
  absl::flat_hash_map<const EvictionNode*, Entry*> held_;
  // The entries that LRU would hold.
  Lru<Entry, &Entry::link> lru_;
  // One hash in 2 to the power of this is sampled.
  int sample_bits_ = 0;
  // These count only the sample, in the unit of the chunks' sizes.
  uint64_t held_size_ = 0;
  uint64_t lru_size_ = 0;
  uint64_t ghost_size_ = 0;
  double lead_ = 0;
  // Forgotten wins, which pay for the next losses but allow no new ghosts.
  double cover_ = 0;
  bool traffic_changed_ = false;
  bool has_only_recovered_wins_ = false;  // From a restart until the first eviction.
  size_t charged_entries_ = 0;
  MemoryBudget::Claim memory_;
};

}  // namespace kvloft
