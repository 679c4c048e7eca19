// The part of Arena that a Eraser drives.
#include <algorithm>

#include "server/arena/arena.h"

namespace kvloft {
namespace {

// These bound how long a step holds the lock, and how much free space it takes out of use.
constexpr uint64_t kEntriesJudgedAtOnce = 256;
constexpr int kRegionsAtOnce = 256;
constexpr size_t kRangesAtOnce = 256;
constexpr uint64_t kBorrowedPartOfArena = 128;

}  // namespace

bool Arena::MayHoldExpired() const {
  MutexLock lock(mutex_);
  return rules_->Expires() && rules_->ttl_clock->Now() >= next_expiry_;
}

ListCursor Arena::WithdrawDead(uint64_t cursor) {
  MutexLock lock(mutex_);
  if (cursor == 0) next_expiry_ = absl::InfiniteFuture();
  const uint64_t end = std::min<uint64_t>(cursor + kEntriesJudgedAtOnce, index_.end_number());
  for (; cursor < end; ++cursor) {
    ArenaEntry& entry = index_.At(cursor);
    if (!entry.published()) continue;
    const Liveness liveness = WithdrawIfDead(entry);
    if (liveness == Liveness::kLive) NoteExpiry(entry);
    if (liveness == Liveness::kClockInDoubt) next_expiry_ = absl::InfinitePast();  // Look again.
  }
  return end < index_.end_number() ? ListCursor(end) : std::nullopt;
}

void Arena::MarkForErase(bool under_pins_too) {
  MutexLock lock(mutex_);
  dirty_regions_.OweAllUsed();
  if (!under_pins_too) return;
  for (ArenaEntry* entry : unpublished_) {
    // The pages of one that is being filled, or was never verified, may hold anybody's bytes.
    if (entry->stage == ArenaEntry::Stage::kFilling || !entry->trusted ||
        rules_->purges->Judge(entry->placement.chunk.origin) != Liveness::kLive) {
      SetTainted(*entry, true);
    }
  }
}

std::vector<PageRange> Arena::TakeRangesToErase() {
  std::vector<PageRange> ranges;
  MutexLock lock(mutex_);
  for (int regions = 0; regions < kRegionsAtOnce && ranges.size() < kRangesAtOnce &&
                        borrowed_pages_ <= capacity_pages_ / kBorrowedPartOfArena;
       ++regions) {
    const std::optional<PageRange> region = dirty_regions_.TakeOwed();
    if (!region) break;
    for (const PageRange& hole : space_.TakeAllWithin(*region)) {
      borrowed_pages_ += hole.count;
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
    borrowed_pages_ -= range.count;
    if (!erased) dirty_regions_.Mark(range, DirtyRegions::State::kOwed);
  }
}

Arena::Debt Arena::debt() const {
  MutexLock lock(mutex_);
  return {.in_free_space = dirty_regions_.owes_any(), .under_pins = tainted_entries_ > 0};
}

void Arena::MarkAllFreeSpaceDirty() {
  MutexLock lock(mutex_);
  dirty_regions_.Mark({0, capacity_pages_}, DirtyRegions::State::kUsed);
}

}  // namespace kvloft
