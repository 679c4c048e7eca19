#include "server/policy/ghost_table.h"

#include <algorithm>
#include <utility>

namespace kvloft {

void GhostTable::Allow(uint64_t keys) {
  allowed_keys_ = std::clamp<uint64_t>(keys, allowed_keys_, kMostKeys);
}

void GhostTable::Set(uint64_t hash, uint32_t value) {
  Shard& shard = shards_[hash % kShards];
  // Some buckets overflow well before the shard is full, so it doubles when it is a quarter full.
  const size_t slots = shard.buckets.size() * kWays;
  if (shard.keys >= slots / 4 && slots * kShards < allowed_keys_) TryGrow(shard);
  Bucket& bucket = shard.buckets[SlotTagOf(hash) & (shard.buckets.size() - 1)];
  // Move-to-front: the entries shift back by one, as far as the key's old entry or the first empty
  // one. If there is neither, the last entry drops out.
  Entry moved{SlotTagOf(hash), value};
  for (Entry& entry : bucket) {
    std::swap(entry, moved);
    if (moved.tag == SlotTagOf(hash) || moved.value == 0) break;
  }
  shard.keys += moved.value == 0;
}

// A shard's first bucket is not charged, so that a table works however little memory is left.
void GhostTable::TryGrow(Shard& shard) {
  const size_t more_bytes = shard.buckets.size() * sizeof(Bucket);
  if (more_bytes > 0 && !MemoryBudget::OfProcess().TryGrowHistory(memory_, more_bytes)) return;
  std::vector<Bucket> buckets(std::max<size_t>(2 * shard.buckets.size(), 1));
  for (const Bucket& bucket : shard.buckets) {
    for (const Entry& entry : bucket) {
      if (entry.value == 0) break;
      *std::ranges::find(buckets[entry.tag & (buckets.size() - 1)], 0U, &Entry::value) = entry;
    }
  }
  shard.buckets = std::move(buckets);
}

}  // namespace kvloft
