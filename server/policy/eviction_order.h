// The order in which one tier gives up its chunks. Not thread-safe.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/functional/function_ref.h"
#include "server/policy/forecast.h"
#include "server/policy/lru.h"
#include "server/policy/policy.h"

namespace kvloft {

// The part of a chunk that a ranking works on. Its owner derives from it and sets `size`.
struct EvictionNode {
  LruLink<EvictionNode> link;
  uint32_t size = 1;   // In the unit of the ranking's capacity.
  uint32_t place = 0;  // The ranking's own.
};

using EvictionList = Lru<EvictionNode, &EvictionNode::link>;

class EvictionOrder {
 public:
  using InUse = absl::FunctionRef<bool(const EvictionNode&)>;

  static std::unique_ptr<EvictionOrder> Create(Policy policy, uint64_t capacity);

  virtual ~EvictionOrder() = default;

  // Comes before room is made for the chunk, which counts as just used. `hash` names it, here and
  // in Evict.
  virtual void Add(EvictionNode& chunk, uint64_t hash) = 0;
  // Comes before a chain is touched, even if none of it is held.
  virtual void Advance(const Access& /*use*/) {}
  // A chain is touched tail first, so that its tail goes before its head.
  virtual void Touch(EvictionNode& chunk, const Access& use, uint32_t position) = 0;
  // The next chunk to evict, or null if all are in use.
  virtual EvictionNode* Victim(InUse in_use) = 0;
  virtual void Remove(EvictionNode& chunk) = 0;
  // Removes a chunk for want of room.
  virtual void Evict(EvictionNode& chunk, uint64_t /*hash*/) { Remove(chunk); }
};

}  // namespace kvloft
