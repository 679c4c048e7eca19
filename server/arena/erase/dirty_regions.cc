#include "server/arena/erase/dirty_regions.h"

#include <algorithm>

namespace kvloft {
namespace {

constexpr uint64_t kMaxRegions = 65536;

}  // namespace

DirtyRegions::DirtyRegions(uint64_t pages)
    : region_pages_(pages / kMaxRegions + 1), regions_(pages / region_pages_ + 1) {}

void DirtyRegions::Mark(PageRange range, State state) {
  for (size_t at = range.first / region_pages_; at * region_pages_ < range.end(); ++at) {
    if (state == State::kOwed && regions_[at] != State::kOwed) ++owed_regions_;
    regions_[at] = std::max(regions_[at], state);
  }
}

void DirtyRegions::OweAllUsed() {
  std::ranges::replace(regions_, State::kUsed, State::kOwed);
  owed_regions_ = std::ranges::count(regions_, State::kOwed);
}

bool DirtyRegions::Owes(PageRange range) const {
  if (!owes_any()) return false;
  for (size_t at = range.first / region_pages_; at * region_pages_ < range.end(); ++at) {
    if (regions_[at] == State::kOwed) return true;
  }
  return false;
}

std::optional<PageRange> DirtyRegions::TakeOwed() {
  if (!owes_any()) return std::nullopt;
  while (regions_[next_] != State::kOwed) next_ = (next_ + 1) % regions_.size();
  regions_[next_] = State::kClean;
  --owed_regions_;
  return PageRange{next_ * region_pages_, region_pages_};
}

}  // namespace kvloft
