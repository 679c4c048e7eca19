#include "server/arena/arena.h"

#include <algorithm>

namespace kvloft {
namespace {

// With chunks of several sizes, an arena that is kept quite full fragments without bound.
constexpr uint64_t kMixedSizesFreePercent = 5;
// Bounds how long a listing holds the lock.
constexpr uint64_t kSlotsListedAtOnce = 1024;

uint64_t PagesOf(const ArenaEntry& entry) { return PagesFor(entry.placement.chunk.size_bytes); }
// Not the low bits, which choose a chunk's drive.
uint64_t ShardOf(const ChunkId& id) { return StableHash(id) >> 56; }
bool IsPinned(const Ranked& entry) { return static_cast<const ArenaEntry&>(entry).pins > 0; }

}  // namespace

Pin::~Pin() {
  if (entry_ != nullptr) arena_->Unpin(*entry_);
}

Arena::Arena(uint64_t capacity_pages, Recovered recovered, RetireSlot retire_slot, Policy policy)
    : capacity_pages_(capacity_pages),
      policy_(policy),
      damaged_at_start_(recovered.damaged),
      retire_slot_(std::move(retire_slot)),
      ranking_(Ranking::Create(policy, capacity_pages)),
      space_(capacity_pages) {
  for (auto& shard : index_) shard.reserve(recovered.chunks.size() / index_.kCount);
  published_chunks_ = recovered.chunks.size();
  std::vector<bool> slot_taken;
  for (Placement& placement : recovered.chunks) {
    for (const Extent& extent : placement.extents) {
      space_.Take({extent.first_page, extent.pages});
      if (extent.slot >= slot_taken.size()) slot_taken.resize(extent.slot + size_t{1});
      slot_taken[extent.slot] = true;
    }
    next_sequence_ = std::max(next_sequence_, placement.sequence + 1);
    auto* entry = new ArenaEntry{
        .placement = std::move(placement), .sealed = true, .trusted = false, .published = true};
    index_.For(ShardOf(entry->placement.chunk.id)).insert(entry);
    AddToListing(*entry);
    Rank(*entry);
    ++entries_by_pages_[PagesOf(*entry)];
  }
  next_slot_ = slot_taken.size();
  for (uint32_t slot = next_slot_; slot-- > 0;) {
    if (!slot_taken[slot]) free_slots_.push_back(slot);
  }
}

Arena::~Arena() {
  for (const auto& shard : index_) {
    for (const ArenaEntry* entry : shard) delete entry;
  }
}

bool Arena::Contains(const ChunkId& id) const {
  MutexLock lock(mutex_);
  return EntryOf(id) != nullptr;
}

Pin Arena::Find(const ChunkId& id) {
  MutexLock lock(mutex_);
  ArenaEntry* entry = EntryOf(id);
  return entry != nullptr ? NewPin(*entry) : Pin();
}

void Arena::NoteLoad(const Pin& pin, uint32_t request) {
  MutexLock lock(mutex_);
  const uint32_t earlier = std::exchange(pin.entry_->last_request, request);
  if (earlier != 0 && earlier != request) EndProbation(*pin.entry_);
}

void Arena::Touch(absl::Span<const ChunkId> chain, const Use& use, Standing standing) {
  MutexLock lock(mutex_);
  ranking_->Advance(use);
  for (auto id = chain.rbegin(); id != chain.rend(); ++id) {
    ArenaEntry* found = EntryOf(*id);
    if (found == nullptr) continue;
    ArenaEntry& entry = *found;
    ranking_->Touch(entry, use, entry.placement.chunk.position);
    if (standing == Standing::kProven) EndProbation(entry);
    if (probation_.Contains(entry)) probation_.MarkUsed(entry);
  }
}

Pin Arena::Allocate(const ChunkInfo& chunk, Standing standing) {
  const uint64_t pages = PagesFor(chunk.size_bytes);
  MutexLock lock(mutex_);
  if (pages > capacity_pages_ - pinned_pages_) return {};
  // Pinned from the start, or the ranking might give it up to make its own room.
  auto* entry =
      new ArenaEntry{.placement = {.chunk = chunk, .sequence = next_sequence_++}, .pins = 1};
  Rank(*entry);
  if (!MakeRoom(pages, standing)) {
    ranking_->Remove(*entry);
    delete entry;
    return {};
  }
  pinned_pages_ += pages;
  for (const PageRange& range : space_.Allocate(pages)) {
    entry->placement.extents.push_back(
        {range.first, static_cast<uint32_t>(range.count), TakeSlot()});
  }
  ++entries_by_pages_[pages];
  if (standing == Standing::kOnProbation) {
    probation_.MarkUsed(*entry);
    probation_pages_ += pages;
  }
  return {this, entry};
}

bool Arena::Publish(const Pin& pin) {
  MutexLock lock(mutex_);
  if (!index_.For(ShardOf(pin.chunk().id)).insert(pin.entry_).second) return false;
  ++published_chunks_;
  pin.entry_->published = true;
  AddToListing(*pin.entry_);
  if (observer_) observer_(pin.chunk().id, Change::kStored);
  return true;
}

void Arena::Erase(const Pin& pin) {
  MutexLock lock(mutex_);
  if (pin.entry_->published) Unpublish(*pin.entry_, Change::kDiscarded);
}

void Arena::Observe(Observer observer) {
  MutexLock lock(mutex_);
  observer_ = std::move(observer);
}

ListCursor Arena::List(uint64_t cursor, std::vector<ChunkId>& ids) const {
  MutexLock lock(mutex_);
  const uint64_t end = std::min<uint64_t>(cursor + kSlotsListedAtOnce, listing_.size());
  for (; cursor < end; ++cursor) {
    if (listing_[cursor] != nullptr) ids.push_back(listing_[cursor]->placement.chunk.id);
  }
  return end < listing_.size() ? ListCursor(end) : std::nullopt;
}

std::vector<PageRange> Arena::Holes() const {
  MutexLock lock(mutex_);
  return space_.Holes();
}

ArenaUsage Arena::Usage() const {
  MutexLock lock(mutex_);
  return {.capacity_bytes = capacity_bytes(),
          .used_bytes = (capacity_pages_ - space_.free_pages()) * kPageBytes,
          .pinned_bytes = pinned_pages_ * kPageBytes,
          .chunks = published_chunks_,
          .evicted_chunks = evicted_chunks_,
          .damaged_at_start = damaged_at_start_};
}

ArenaEntry* Arena::EntryOf(const ChunkId& id) const {
  const auto& shard = index_.For(ShardOf(id));
  const auto found = shard.find(id);
  return found != shard.end() ? *found : nullptr;
}

Pin Arena::NewPin(ArenaEntry& entry) {
  if (entry.pins++ == 0) pinned_pages_ += PagesOf(entry);
  return {this, &entry};
}

void Arena::Unpin(ArenaEntry& entry) {
  MutexLock lock(mutex_);
  if (--entry.pins > 0) return;
  pinned_pages_ -= PagesOf(entry);
  if (entry.published) return;
  ranking_->Remove(entry);
  Destroy(&entry);
}

void Arena::Rank(ArenaEntry& entry) {
  entry.size = PagesOf(entry);
  ranking_->Add(entry, StableHash(entry.placement.chunk.id));
}

bool Arena::MakeRoom(uint64_t pages, Standing standing) {
  const bool mixed = entries_by_pages_.size() > (entries_by_pages_.contains(pages) ? 1 : 0);
  const uint64_t slack = mixed ? capacity_pages_ * kMixedSizesFreePercent / 100 : 0;
  const uint64_t wanted = std::min(pages + slack, capacity_pages_ - pinned_pages_);
  while (space_.free_pages() < wanted) {
    const bool over_share =
        standing == Standing::kOnProbation && probation_pages_ + pages > capacity_pages_ / 2;
    ArenaEntry* victim = over_share ? probation_.Victim(IsPinned)
                                    : static_cast<ArenaEntry*>(ranking_->Victim(IsPinned));
    if (victim == nullptr) break;
    Unpublish(*victim, Change::kEvicted);
    ranking_->Evict(*victim, StableHash(victim->placement.chunk.id));
    Destroy(victim);
    ++evicted_chunks_;
  }
  return space_.free_pages() >= pages;
}

uint32_t Arena::TakeSlot() {
  if (free_slots_.empty()) return next_slot_++;
  const uint32_t slot = free_slots_.back();
  free_slots_.pop_back();
  return slot;
}

void Arena::EndProbation(ArenaEntry& entry) {
  if (!probation_.Contains(entry)) return;
  probation_.Remove(entry);
  probation_pages_ -= PagesOf(entry);
}

void Arena::AddToListing(const ArenaEntry& entry) {
  const uint32_t slot = entry.placement.extents.front().slot;
  if (slot >= listing_.size()) listing_.resize(slot + size_t{1});
  listing_[slot] = &entry;
}

void Arena::Unpublish(ArenaEntry& entry, Change change) {
  index_.For(ShardOf(entry.placement.chunk.id)).erase(&entry);
  --published_chunks_;
  listing_[entry.placement.extents.front().slot] = nullptr;
  entry.published = false;
  if (observer_) observer_(entry.placement.chunk.id, change);
}

void Arena::Destroy(ArenaEntry* entry) {
  EndProbation(*entry);
  for (const Extent& extent : entry->placement.extents) {
    if (entry->sealed) retire_slot_(extent.slot);
    free_slots_.push_back(extent.slot);
    space_.Free({extent.first_page, extent.pages});
  }
  if (--entries_by_pages_[PagesOf(*entry)] == 0) entries_by_pages_.erase(PagesOf(*entry));
  delete entry;
}

}  // namespace kvloft
