// The parts of Arena that only the pool uses: which chunks an engine holds too, and which a tier
// has yet to write. The first are evicted before all others, and the second after them.
#include "server/arena/arena.h"

namespace kvloft {

Holder Arena::AddHolder() {
  MutexLock lock(mutex_);
  // There are far fewer engines than numbers, so this ends.
  do {
    ++last_holder_;
  } while (last_holder_ == kNoHolder || !holders_.insert(last_holder_).second);
  return last_holder_;
}

void Arena::RemoveHolder(Holder holder) {
  MutexLock lock(mutex_);
  holders_.erase(holder);
}

void Arena::Hold(absl::Span<const ChunkId> chain, Holder holder) {
  MutexLock lock(mutex_);
  if (holders_.empty()) return;
  index_.FindEachBackwards(chain, [&](ArenaEntry* entry) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    if (entry == nullptr) return;
    if (holder == kNoHolder) return ShareIfHeld(*entry);
    const Holder former = std::exchange(entry->holder, holder);
    const bool shared =
        entry->holding == Holding::kShared || (former != holder && holders_.contains(former));
    SetHolding(*entry, shared ? Holding::kShared : Holding::kHeld);
  });
}

void Arena::Share(const Pin& pin) {
  MutexLock lock(mutex_);
  SetHolding(*pin.entry_, Holding::kShared);
}

void Arena::PlaceOffered(absl::Span<const ChunkId> chain, absl::Span<const LastUse> uses) {
  MutexLock lock(mutex_);
  for (size_t i = chain.size(); i-- > 0;) {
    ArenaEntry* const entry = index_.Find(chain[i]);
    if (entry == nullptr) continue;
    SetHolding(*entry, Holding::kNone);
    tenants_.Of(*entry).eviction_order->Place(*entry, uses[i]);
  }
}

void Arena::AwaitWrite(const ChunkInfo& chunk, bool spared) {
  MutexLock lock(mutex_);
  Awaited& awaited = awaited_[chunk.id];
  ++awaited.tiers;
  if (spared && awaited.spared++ == 0) {
    tenants_.For(chunk.origin.tenant).spared_pages += PagesFor(chunk.size_bytes);
  }
}

void Arena::EndAwaitWrite(const ChunkInfo& chunk, bool spared) {
  MutexLock lock(mutex_);
  const auto found = awaited_.find(chunk.id);
  if (spared && --found->second.spared == 0) {
    tenants_.For(chunk.origin.tenant).spared_pages -= PagesFor(chunk.size_bytes);
  }
  if (--found->second.tiers > 0) return;
  awaited_.erase(found);
  if (ArenaEntry* const entry = index_.Find(chunk.id)) RelistIfHeld(*entry);
}

void Arena::SetHolding(ArenaEntry& entry, Holding holding) {
  TenantState& tenant_state = tenants_.Of(entry);
  if (entry.holding == Holding::kHeld) tenant_state.held.Remove(entry);
  if (holding == Holding::kHeld) {
    EndProbation(entry);
    tenant_state.held.MarkUsed(entry);
  }
  entry.holding = holding;
}

void Arena::ShareIfHeld(ArenaEntry& entry) {
  if (entry.holding != Holding::kHeld) return;
  SetHolding(entry, holders_.contains(entry.holder) ? Holding::kShared : Holding::kNone);
}

void Arena::RelistIfHeld(ArenaEntry& entry) {
  auto& held = tenants_.Of(entry).held;
  if (entry.holding == Holding::kHeld && !held.Contains(entry)) held.MarkUsed(entry);
}

// A chunk that cannot go now leaves the list, so that no search passes it twice. It returns with
// RelistIfHeld.
ArenaEntry* Arena::HeldVictim(TenantState& tenant_state) {
  while (ArenaEntry* const entry = tenant_state.held.coldest()) {
    if (!holders_.contains(entry->holder)) {
      SetHolding(*entry, Holding::kNone);
    } else if (entry->pins > 0 || awaited_.contains(entry->id())) {
      tenant_state.held.Remove(*entry);
    } else {
      return entry;
    }
  }
  return nullptr;
}

// The backlog is spared only while the tenant has something else to evict, because a slow tier
// must never cost a store.
ArenaEntry* Arena::PolicyVictim(TenantState& tenant_state) {
  const bool spares_backlog =
      tenant_state.spared_pages > 0 &&
      tenant_state.spared_pages + tenant_state.pinned_pages < tenant_state.pages;
  return static_cast<ArenaEntry*>(tenant_state.eviction_order->Victim(
      [&](const EvictionNode& node) ABSL_NO_THREAD_SAFETY_ANALYSIS {
        const auto& entry = static_cast<const ArenaEntry&>(node);
        if (entry.pins > 0 || !spares_backlog) return entry.pins > 0;
        const auto found = awaited_.find(entry.id());
        return found != awaited_.end() && found->second.spared > 0;
      }));
}

}  // namespace kvloft
