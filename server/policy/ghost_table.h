// A bounded map from the hashes of keys to a number each, at 8 bytes a key. When it is full it
// forgets keys that were set long ago, and about once in 50,000 times it takes a new key for an old
// one. Not thread-safe.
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

  // Lets it grow to about this many keys, within the two bounds. It grows only as keys come.
  void Allow(uint64_t keys);

  // 0 for a key that it does not know.
  uint32_t Get(uint64_t hash) const {
    // With no branch on what is read, the reads for many keys overlap.
    uint32_t value = 0;
    for (const Entry& entry : BucketOf(hash)) {
      value |= entry.value & -static_cast<uint32_t>(entry.tag == SlotTagOf(hash));
    }
    return value;
  }
  // Starts to fetch the key's memory. Doing so for all keys of a chain first waits for it only
  // once.
  void Prefetch(uint64_t hash) const { __builtin_prefetch(&BucketOf(hash)); }
  // `value` is not 0.
  void Set(uint64_t hash, uint32_t value);

 private:
  // Each shard grows on its own, so that no call moves more than a few thousand keys.
  static constexpr size_t kShards = 1024;
  static constexpr size_t kWays = 8;

  struct Entry {
    uint32_t tag = 0;
    uint32_t value = 0;
  };
  // One cache line, with the latest key first.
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
