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
    if (state == State::kMustErase && regions_[at] != State::kMustErase) ++regions_to_erase_;
    regions_[at] = std::max(regions_[at], state);
  }
}

void DirtyRegions::MarkUsedForErase() {
  std::ranges::replace(regions_, State::kUsed, State::kMustErase);
  regions_to_erase_ = std::ranges::count(regions_, State::kMustErase);
}

bool DirtyRegions::MustErase(PageRange range) const {
  if (!any_to_erase()) return false;
  for (size_t at = range.first / region_pages_; at * region_pages_ < range.end(); ++at) {
    if (regions_[at] == State::kMustErase) return true;
  }
  return false;
}

std::optional<PageRange> DirtyRegions::TakeNextToErase() {
  if (!any_to_erase()) return std::nullopt;
  while (regions_[next_] != State::kMustErase) next_ = (next_ + 1) % regions_.size();
  regions_[next_] = State::kClean;
  --regions_to_erase_;
  return PageRange{next_ * region_pages_, region_pages_};
}

}  // namespace kvloft
