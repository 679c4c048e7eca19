#include "server/policy/key_history.h"

#include <algorithm>

namespace kvloft {
namespace {

uint32_t SlotTagOf(uint64_t hash) { return hash >> 32; }

}  // namespace

void KeyHistory::Allow(uint64_t keys) {
  allowed_keys_ = std::clamp<uint64_t>(keys, allowed_keys_, kMostKeys);
}

uint32_t KeyHistory::Get(uint64_t hash) const {
  const std::vector<Bucket>& buckets = shards_[hash % kShards].buckets;
  if (buckets.empty()) return 0;
  for (const Entry& entry : buckets[SlotTagOf(hash) & (buckets.size() - 1)]) {
    if (entry.tag == SlotTagOf(hash)) return entry.value;
  }
  return 0;
}

void KeyHistory::Set(uint64_t hash, uint32_t value) {
  Shard& shard = shards_[hash % kShards];
  // Buckets begin to overflow well before the shard is full.
  const size_t room = shard.buckets.size() * kWays;
  if (shard.keys >= room / 4 && room * kShards < allowed_keys_) Grow(shard);
  Bucket& bucket = shard.buckets[SlotTagOf(hash) & (shard.buckets.size() - 1)];
  const auto replaced = std::find_if(bucket.begin(), bucket.end() - 1, [&](const Entry& entry) {
    return entry.tag == SlotTagOf(hash) || entry.value == 0;
  });
  shard.keys += replaced->value == 0;
  std::move_backward(bucket.begin(), replaced, replaced + 1);
  bucket.front() = {SlotTagOf(hash), value};
}

void KeyHistory::Grow(Shard& shard) {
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
