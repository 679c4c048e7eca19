// A simulated tier, which holds only the hashes of its chunks. It drives its EvictionOrder as the
// cache drives that of a real tier. Not thread-safe.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/container/node_hash_map.h"
#include "absl/types/span.h"
#include "server/policy/eviction_order.h"

namespace kvloft {

struct SimulatedChunk {
  uint64_t hash = 0;
  // Its position in its chain.
  uint32_t position = 0;
  // It is in the same unit as the tier's capacity.
  uint32_t size = 1;
};

class SimulatedTier {
 public:
  SimulatedTier(Policy policy, uint64_t capacity)
      : capacity_(capacity), order_(EvictionOrder::Create(policy, capacity)) {}

  bool Contains(uint64_t hash) const { return entries_.contains(hash); }

  // Chains are given head first. Returns how many leading chunks are held, and marks those as used.
  size_t Lookup(absl::Span<const SimulatedChunk> chain, const Access& use);
  // Adds the chunks that the tier lacks. It stops where it would have to evict the chain's own
  // head.
  void Store(absl::Span<const SimulatedChunk> chain, const Access& use);
  // The tier shrinks to a lower capacity with its next store.
  void SetCapacity(uint64_t capacity) { capacity_ = capacity; }

  // Takes chunks that an engine is about to evict, head first, for as long as they are worth the
  // room. There is one use for each.
  void Offer(absl::Span<const SimulatedChunk> chunks, absl::Span<const LastUse> uses);
  // An offer evicts no leased chunk. The tier must hold them all.
  void SetLeased(absl::Span<const SimulatedChunk> chunks, bool leased);
  void Remove(absl::Span<const SimulatedChunk> chunks);

 private:
  struct Entry : EvictionNode {
    uint64_t hash = 0;
    // The number of the latest store that included the chunk. That store must not evict it.
    uint64_t pinned_by = 0;
    bool leased = false;
  };

  void Touch(absl::Span<const SimulatedChunk> chain, const Access& use);
  // Returns false if nothing can be evicted, or nothing that is worth as little as `offered`.
  bool EvictOne(const LastUse* offered = nullptr);

  uint64_t capacity_;
  const std::unique_ptr<EvictionOrder> order_;
  absl::node_hash_map<uint64_t, Entry> entries_;
  uint64_t used_ = 0;
  uint64_t stores_ = 0;
};

}  // namespace kvloft
