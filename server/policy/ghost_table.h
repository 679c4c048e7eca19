// A ghost table: it remembers a number for each key, whether or not a tier holds the key's chunk.
// Not thread-safe.
//
// It is a set-associative cache of 32-bit tags, at 8 bytes a key. A full bucket forgets the key
// that was set longest ago. About once in 50,000 times a new key has the tag of an old one, and
// gets its value. The table's growth is charged to the process's MemoryBudget as a history.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "common/memory_budget.h"

namespace kvloft {

class GhostTable {
 public:
  static constexpr size_t kLeastKeys = size_t{1} << 19;
  static constexpr size_t kMostKeys = size_t{1} << 23;

  // Raises the table's maximum size to about this many keys, within the two bounds. The table grows
  // only as keys arrive, and only while the budget allows it.
  void Allow(uint64_t keys);

  // Returns 0 for an unknown key.
  uint32_t Get(uint64_t hash) const {
    // The loop does not branch on what it reads, so the CPU overlaps the cache misses of many keys.
    uint32_t value = 0;
    for (const Entry& entry : BucketOf(hash)) {
      value |= entry.value & -static_cast<uint32_t>(entry.tag == SlotTagOf(hash));
    }
    return value;
  }
  // Prefetches the key's bucket. Call it for all keys of a chain first, so that their cache misses
  // overlap.
  void Prefetch(uint64_t hash) const { __builtin_prefetch(&BucketOf(hash)); }
  // `value` must not be 0.
  void Set(uint64_t hash, uint32_t value);

 private:
  // Each shard grows on its own, so that no call moves more than a few thousand keys.
  static constexpr size_t kShards = 1024;
  static constexpr size_t kWays = 8;

  struct Entry {
    uint32_t tag = 0;
    uint32_t value = 0;
  };
  // A bucket is one cache line. Its entries are in the order in which they were set, latest first.
  struct alignas(kWays * sizeof(Entry)) Bucket : std::array<Entry, kWays> {};
  struct Shard {
    std::vector<Bucket> buckets;
    size_t keys = 0;
  };

  static uint32_t SlotTagOf(uint64_t hash) { return hash >> 32; }
  const Bucket& BucketOf(uint64_t hash) const {
    static constexpr Bucket kEmpty{};
    const std::vector<Bucket>& buckets = shards_[hash % kShards].buckets;
    return buckets.empty() ? kEmpty : buckets[SlotTagOf(hash) & (buckets.size() - 1)];
  }
  void TryGrow(Shard& shard);

  std::vector<Shard> shards_{kShards};
  size_t allowed_keys_ = kLeastKeys;
  MemoryBudget::Claim memory_;
};

}  // namespace kvloft
