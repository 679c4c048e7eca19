// The methods of Arena that the Eraser calls.
#include <algorithm>

#include "server/arena/arena.h"

namespace kvloft {
namespace {

// These bound how long a step holds the lock, and how much free space it takes out of use.
constexpr uint64_t kEntriesCheckedAtOnce = 256;
constexpr int kRegionsAtOnce = 256;
constexpr size_t kRangesAtOnce = 256;
constexpr uint64_t kErasingPartOfArena = 128;

}  // namespace

bool Arena::MayHoldExpired() const {
  MutexLock lock(mutex_);
  return rules_->Expires() && rules_->ttl_clock->Now() >= next_expiry_;
}

ListCursor Arena::WithdrawDead(uint64_t cursor) {
  MutexLock lock(mutex_);
  if (cursor == 0) next_expiry_ = absl::InfiniteFuture();
  const uint64_t end = std::min<uint64_t>(cursor + kEntriesCheckedAtOnce, index_.end_number());
  for (; cursor < end; ++cursor) {
    ArenaEntry& entry = index_.At(cursor);
    if (!entry.published()) continue;
    const Liveness liveness = WithdrawIfDead(entry);
    if (liveness == Liveness::kLive) UpdateNextExpiry(entry);
    if (liveness == Liveness::kClockInDoubt) next_expiry_ = absl::InfinitePast();  // Look again.
  }
  return end < index_.end_number() ? ListCursor(end) : std::nullopt;
}

ListCursor Arena::PinNextUntrusted(uint64_t cursor, Pin& pin) {
  MutexLock lock(mutex_);
  const uint64_t end = std::min<uint64_t>(cursor + kEntriesCheckedAtOnce, index_.end_number());
  for (; cursor < end && !pin; ++cursor) {
    ArenaEntry& entry = index_.At(cursor);
    if (entry.published() && !entry.trusted) pin = NewPin(entry);
  }
  return cursor < index_.end_number() ? ListCursor(cursor) : std::nullopt;
}

void Arena::MarkForErase(bool include_pinned) {
  MutexLock lock(mutex_);
  dirty_regions_.MarkUsedForErase();
  if (!include_pinned) return;
  for (ArenaEntry* entry : unpublished_) {
    // A chunk that is being filled, or was never verified, may have any former chunk's bytes.
    if (entry->stage == ArenaEntry::Stage::kFilling || !entry->trusted ||
        rules_->purges->Judge(entry->placement.chunk.origin) != Liveness::kLive) {
      SetNeedsErase(*entry, true);
    }
  }
}

std::vector<PageRange> Arena::TakeRangesToErase() {
  std::vector<PageRange> ranges;
  MutexLock lock(mutex_);
  for (int regions = 0; regions < kRegionsAtOnce && ranges.size() < kRangesAtOnce &&
                        erasing_pages_ <= capacity_pages_ / kErasingPartOfArena;
       ++regions) {
    const std::optional<PageRange> region = dirty_regions_.TakeNextToErase();
    if (!region) break;
    for (const PageRange& hole : space_.TakeAllWithin(*region)) {
      erasing_pages_ += hole.count;
      if (!ranges.empty() && ranges.back().end() == hole.first) {
        ranges.back().count += hole.count;
      } else {
        ranges.push_back(hole);
      }
    }
  }
  return ranges;
}

void Arena::ReturnErasedRanges(absl::Span<const PageRange> ranges, bool erased) {
  MutexLock lock(mutex_);
  for (const PageRange& range : ranges) {
    space_.Free(range);
    erasing_pages_ -= range.count;
    if (!erased) dirty_regions_.Mark(range, DirtyRegions::State::kMustErase);
  }
}

Arena::PendingErase Arena::pending_erase() const {
  MutexLock lock(mutex_);
  return {.in_free_space = dirty_regions_.any_to_erase(), .under_pins = entries_to_erase_ > 0};
}

void Arena::MarkAllFreeSpaceDirty() {
  MutexLock lock(mutex_);
  dirty_regions_.Mark({0, capacity_pages_}, DirtyRegions::State::kUsed);
}

}  // namespace kvloft
