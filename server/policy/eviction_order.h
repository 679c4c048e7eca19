// The interface of an eviction policy: it decides which of a tier's chunks is evicted next. Not
// thread-safe.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/functional/function_ref.h"
#include "server/policy/forecast.h"
#include "server/policy/lru.h"
#include "server/policy/policy.h"

namespace kvloft {

// The state that an EvictionOrder has for each chunk. The chunk's owner derives from it and sets
// `size`.
struct EvictionNode {
  LruLink<EvictionNode> link;
  // It is in the same unit as the order's capacity.
  uint32_t size = 1;
  // Only the order uses this, to record which of its lists holds the chunk.
  uint32_t place = 0;
};

using EvictionList = Lru<EvictionNode, &EvictionNode::link>;

class EvictionOrder {
 public:
  using InUse = absl::FunctionRef<bool(const EvictionNode&)>;

  static std::unique_ptr<EvictionOrder> Create(Policy policy, uint64_t capacity);

  virtual ~EvictionOrder() = default;

  // Adds a chunk as just used. Call it before evicting to make space for the chunk. `hash`
  // identifies the chunk, here and in Evict.
  virtual void Add(EvictionNode& chunk, uint64_t hash) = 0;
  // Passes on a request's time and forecast. Call it before touching the request's chain, even if
  // the tier holds none of it.
  virtual void Advance(const Access& /*use*/) {}
  // Records a use. Touch a chain tail first, so that its tail is evicted before its head.
  virtual void Touch(EvictionNode& chunk, const Access& use, uint32_t position) = 0;
  // Ranks a chunk that comes back from an engine's cache by an earlier use, tail first. An order
  // without times takes it as just used: engines then evict by age, so the oldest come first.
  virtual void Place(EvictionNode& chunk, const LastUse& use) {
    Touch(chunk, {.request = use.request}, 0);
  }
  // Whether the victim is worth more than a chunk of that use would be.
  virtual bool Outranks(const EvictionNode& victim, const LastUse& use) const = 0;
  // Returns the next chunk to evict, or null if all are in use.
  virtual EvictionNode* Victim(InUse in_use) = 0;
  virtual void Remove(EvictionNode& chunk) = 0;
  // Removes a chunk that is evicted to make space. Unlike Remove, it lets the policy remember the
  // chunk as a ghost.
  virtual void Evict(EvictionNode& chunk, uint64_t /*hash*/) { Remove(chunk); }
};

}  // namespace kvloft
