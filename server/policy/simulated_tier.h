// A tier that holds no bytes, only the hashes of its chunks. It drives its ranking as the cache
// drives that of a real one. Not thread-safe.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/container/node_hash_map.h"
#include "absl/types/span.h"
#include "server/policy/eviction_order.h"

namespace kvloft {

struct SimulatedChunk {
  uint64_t hash = 0;
  uint32_t position = 0;  // In its chain.
  uint32_t size = 1;      // In the unit of the tier's capacity.
};

class SimulatedTier {
 public:
  SimulatedTier(Policy policy, uint64_t capacity)
      : capacity_(capacity), ranking_(EvictionOrder::Create(policy, capacity)) {}

  bool Contains(uint64_t hash) const { return entries_.contains(hash); }

  // Chains are given head first. Returns how many leading chunks are held, and marks those as used.
  size_t Lookup(absl::Span<const SimulatedChunk> chain, const Access& use);
  // Takes the chunks that it lacks, until only the chain's own head could make room.
  void Store(absl::Span<const SimulatedChunk> chain, const Access& use);

 private:
  struct Entry : EvictionNode {
    uint64_t hash = 0;
    uint64_t kept_by = 0;  // The latest store that must not evict it.
  };

  void Touch(absl::Span<const SimulatedChunk> chain, const Access& use);
  void EvictOne();

  const uint64_t capacity_;
  const std::unique_ptr<EvictionOrder> ranking_;
  absl::node_hash_map<uint64_t, Entry> entries_;
  uint64_t used_ = 0;
  uint64_t stores_ = 0;
};

}  // namespace kvloft
