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

void SimulatedTier::Offer(absl::Span<const SimulatedChunk> chunks, absl::Span<const LastUse> uses) {
  ++stores_;
  for (size_t i = 0; i < chunks.size(); ++i) {
    const SimulatedChunk& chunk = chunks[i];
    if (!Contains(chunk.hash)) {
      while (used_ + chunk.size > capacity_ && EvictOne(&uses[i])) continue;
      if (used_ + chunk.size > capacity_) break;
      order_->Add(entries_[chunk.hash] = {{.size = chunk.size}, chunk.hash}, chunk.hash);
      used_ += chunk.size;
    }
    entries_[chunk.hash].pinned_by = stores_;
  }
  for (size_t i = chunks.size(); i-- > 0;) {
    const auto found = entries_.find(chunks[i].hash);
    if (found != entries_.end()) order_->Place(found->second, uses[i]);
  }
}

void SimulatedTier::SetLeased(absl::Span<const SimulatedChunk> chunks, bool leased) {
  for (const SimulatedChunk& chunk : chunks) entries_.at(chunk.hash).leased = leased;
}

void SimulatedTier::Remove(absl::Span<const SimulatedChunk> chunks) {
  for (const SimulatedChunk& chunk : chunks) {
    const auto found = entries_.find(chunk.hash);
    if (found == entries_.end()) continue;
    order_->Remove(found->second);
    used_ -= found->second.size;
    entries_.erase(found);
  }
}

bool SimulatedTier::EvictOne(const LastUse* offered) {
  auto* victim = static_cast<Entry*>(order_->Victim([this](const EvictionNode& chunk) {
    const auto& entry = static_cast<const Entry&>(chunk);
    return entry.pinned_by == stores_ || entry.leased;
  }));
  if (victim == nullptr || (offered != nullptr && order_->Outranks(*victim, *offered)))
    return false;
  const uint64_t hash = victim->hash;
  order_->Evict(*victim, hash);
  used_ -= victim->size;
  entries_.erase(hash);
  return true;
}

}  // namespace kvloft
