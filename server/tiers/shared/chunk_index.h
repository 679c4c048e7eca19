// The catalog's index from a chunk's id to its copies. It stores only a 64-bit hash of the id, so a
// slot takes 17 bytes. Nearly every chunk has one copy, but two daemons that store it at the same
// moment make two. Not thread-safe.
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
    uint32_t slot = 0;     // The pack's slot in the catalog.
    uint32_t ordinal = 0;  // The chunk's index in the pack.

    friend bool operator==(const Copy&, const Copy&) = default;
  };

  // Returns true if this is the chunk's only copy.
  bool Add(const ChunkId& id, Copy copy) {
    const uint64_t hash = absl::HashOf(id);
    const bool only = first_[ShardOf(hash)].emplace(hash, copy).second;
    if (!only) duplicates_.emplace(hash, copy);
    return only;
  }

  // Returns true if the copy was in the index and was the chunk's last.
  bool Remove(const ChunkId& id, Copy copy) {
    const uint64_t hash = absl::HashOf(id);
    auto& shard = first_[ShardOf(hash)];
    const auto first = shard.find(hash);
    if (first == shard.end()) return false;
    for (auto [other, end] = duplicates_.equal_range(hash); other != end; ++other) {
      if (first->second == copy) std::swap(first->second, other->second);
      if (other->second != copy) continue;
      duplicates_.erase(other);
      return false;
    }
    if (first->second != copy) return false;
    shard.erase(first);
    return true;
  }

  // After a hash collision a copy may belong to another chunk, so the caller must compare ids.
  absl::InlinedVector<Copy, 2> CopiesOf(const ChunkId& id) const {
    const uint64_t hash = absl::HashOf(id);
    const auto& shard = first_[ShardOf(hash)];
    const auto first = shard.find(hash);
    if (first == shard.end()) return {};
    absl::InlinedVector<Copy, 2> copies = {first->second};
    for (auto [other, end] = duplicates_.equal_range(hash); other != end; ++other) {
      copies.push_back(other->second);
    }
    return copies;
  }

 private:
  // The table is sharded so that a rehash never stalls a lookup for long.
  static constexpr size_t kShards = 256;
  static size_t ShardOf(uint64_t hash) { return hash % kShards; }

  std::array<absl::flat_hash_map<uint64_t, Copy>, kShards> first_;
  std::unordered_multimap<uint64_t, Copy> duplicates_;
};

}  // namespace kvloft
