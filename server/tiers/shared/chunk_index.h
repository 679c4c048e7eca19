// Where the copies of each chunk lie, by a hash of its id, in 17 bytes a slot. Nearly every chunk
// has one copy; two daemons that store it at the same moment make two. It has no lock.
#pragma once

#include <array>
#include <cstdint>
#include <unordered_map>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/inlined_vector.h"
#include "absl/hash/hash.h"
#include "server/core/chunk.h"

namespace kvloft {

class ChunkIndex {
 public:
  struct Copy {
    uint32_t slot = 0;     // Of its pack.
    uint32_t ordinal = 0;  // In its pack.

    friend bool operator==(const Copy&, const Copy&) = default;
  };

  // True if it is the chunk's only copy.
  bool Add(const ChunkId& id, Copy copy) {
    const uint64_t hash = absl::HashOf(id);
    const bool only = first_[ShardOf(hash)].emplace(hash, copy).second;
    if (!only) further_.emplace(hash, copy);
    return only;
  }

  // True if it was there, and the chunk's only copy.
  bool Remove(const ChunkId& id, Copy copy) {
    const uint64_t hash = absl::HashOf(id);
    auto& shard = first_[ShardOf(hash)];
    const auto first = shard.find(hash);
    if (first == shard.end()) return false;
    for (auto [other, end] = further_.equal_range(hash); other != end; ++other) {
      if (first->second == copy) std::swap(first->second, other->second);
      if (other->second != copy) continue;
      further_.erase(other);
      return false;
    }
    if (first->second != copy) return false;
    shard.erase(first);
    return true;
  }

  // Very rarely, one of them is of another chunk.
  absl::InlinedVector<Copy, 2> CopiesOf(const ChunkId& id) const {
    const uint64_t hash = absl::HashOf(id);
    const auto& shard = first_[ShardOf(hash)];
    const auto first = shard.find(hash);
    if (first == shard.end()) return {};
    absl::InlinedVector<Copy, 2> copies = {first->second};
    for (auto [other, end] = further_.equal_range(hash); other != end; ++other) {
      copies.push_back(other->second);
    }
    return copies;
  }

 private:
  // So that growing never stalls a lookup for long.
  static constexpr size_t kShards = 256;
  static size_t ShardOf(uint64_t hash) { return hash % kShards; }

  std::array<absl::flat_hash_map<uint64_t, Copy>, kShards> first_;
  std::unordered_multimap<uint64_t, Copy> further_;
};

}  // namespace kvloft
