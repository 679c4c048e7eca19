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
struct Ranked {
  LruLink<Ranked> link;
  uint32_t size = 1;   // In the unit of the ranking's capacity.
  uint32_t place = 0;  // The ranking's own.
};

using RankedList = Lru<Ranked, &Ranked::link>;

class Ranking {
 public:
  using InUse = absl::FunctionRef<bool(const Ranked&)>;

  static std::unique_ptr<Ranking> Create(Policy policy, uint64_t capacity);

  virtual ~Ranking() = default;

  // Comes before room is made for the chunk, which counts as just used. `hash` names it, here and
  // in Evict.
  virtual void Add(Ranked& chunk, uint64_t hash) = 0;
  // Comes before a chain is touched, even if none of it is held.
  virtual void Advance(const Use& /*use*/) {}
  // A chain is touched tail first, so that its tail goes before its head.
  virtual void Touch(Ranked& chunk, const Use& use, uint32_t position) = 0;
  // The next chunk to evict, or null if all are in use.
  virtual Ranked* Victim(InUse in_use) = 0;
  virtual void Remove(Ranked& chunk) = 0;
  // Removes a chunk for want of room.
  virtual void Evict(Ranked& chunk, uint64_t /*hash*/) { Remove(chunk); }
};

}  // namespace kvloft
