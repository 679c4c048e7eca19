// A bounded map from the hashes of keys to a number each, at 8 bytes a key. When it is full it
// forgets keys that were set long ago, and about once in 50,000 times it takes a new key for an old
// one. Not thread-safe.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace kvloft {

class KeyHistory {
 public:
  static constexpr size_t kLeastKeys = size_t{1} << 19;
  static constexpr size_t kMostKeys = size_t{1} << 23;

  // Lets it grow to about this many keys, within the two bounds. It grows only as keys come.
  void Allow(uint64_t keys);

  // 0 for a key that it does not know.
  uint32_t Get(uint64_t hash) const;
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
  using Bucket = std::array<Entry, kWays>;  // The latest first.
  struct Shard {
    std::vector<Bucket> buckets;
    size_t keys = 0;
  };

  static void Grow(Shard& shard);

  std::vector<Shard> shards_{kShards};
  size_t allowed_keys_ = kLeastKeys;
};

}  // namespace kvloft
