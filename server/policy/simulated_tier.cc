#include "server/policy/simulated_tier.h"

namespace kvloft {

size_t SimulatedTier::Lookup(absl::Span<const SimulatedChunk> chain, const Access& use) {
  size_t held = 0;
  while (held < chain.size() && Contains(chain[held].hash)) ++held;
  Touch(chain.first(held), use);
  return held;
}

void SimulatedTier::Store(absl::Span<const SimulatedChunk> chain, const Access& use) {
  ++stores_;
  Touch(chain, use);
  uint64_t pinned_size = 0;
  bool grew = false;
  for (const SimulatedChunk& chunk : chain) {
    // A chunk that is held already counts with the size that it was stored with.
    const auto held = entries_.find(chunk.hash);
    pinned_size += held != entries_.end() ? held->second.size : chunk.size;
    if (pinned_size > capacity_) break;
    if (held != entries_.end()) {
      held->second.pinned_by = stores_;
      continue;
    }
    Entry& entry = entries_[chunk.hash] = {{.size = chunk.size}, chunk.hash, stores_};
    order_->Add(entry, chunk.hash);
    for (used_ += chunk.size; used_ > capacity_;) EvictOne();
    grew = true;
  }
  if (grew) Touch(chain, use);
}

void SimulatedTier::Touch(absl::Span<const SimulatedChunk> chain, const Access& use) {
  order_->Advance(use);
  for (auto chunk = chain.rbegin(); chunk != chain.rend(); ++chunk) {
    const auto found = entries_.find(chunk->hash);
    if (found != entries_.end()) order_->Touch(found->second, use, chunk->position);
  }
}

void SimulatedTier::EvictOne() {
  auto& victim = static_cast<Entry&>(*order_->Victim([this](const EvictionNode& chunk) {
    return static_cast<const Entry&>(chunk).pinned_by == stores_;
  }));
  const uint64_t hash = victim.hash;
  order_->Evict(victim, hash);
  used_ -= victim.size;
  entries_.erase(hash);
}

}  // namespace kvloft
