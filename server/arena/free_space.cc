#include "server/arena/free_space.h"

#include <algorithm>

namespace kvloft {
namespace {

PageRange CommonPages(PageRange a, PageRange b) {
  const uint64_t first = std::max(a.first, b.first);
  return {first, std::max(std::min(a.end(), b.end()), first) - first};
}

}  // namespace

FreeSpace::FreeSpace(uint64_t pages, const std::vector<uint64_t>& zone_ends) {
  for (uint64_t first = 0; const uint64_t end : zone_ends) {
    zones_.push_back({{first, end - first}});
    first = end;
  }
  if (zones_.empty()) zones_.push_back({{0, pages}});
  AddHole({0, pages});
}

std::vector<PageRange> FreeSpace::Holes() const {
  std::vector<PageRange> holes;
  holes.reserve(count_by_first_.size());
  for (const auto& [first, count] : count_by_first_) holes.push_back({first, count});
  return holes;
}

absl::InlinedVector<PageRange, 1> FreeSpace::Allocate(uint64_t pages,
                                                      std::optional<uint32_t> zone) {
  const size_t first_zone = zone ? *zone : next_zone_++;
  absl::InlinedVector<PageRange, 1> ranges;
  while (pages > 0) {
    const PageRange hole = BestFit(pages, first_zone);
    const PageRange taken{hole.first, std::min(hole.count, pages)};
    Take(taken);
    ranges.push_back(taken);
    pages -= taken.count;
  }
  return ranges;
}

bool FreeSpace::Take(PageRange range) {
  auto found = count_by_first_.upper_bound(range.first);
  if (found == count_by_first_.begin()) return false;
  --found;
  const PageRange hole{found->first, found->second};
  if (range.first >= hole.end() || range.count > hole.end() - range.first) return false;
  RemoveHole(hole);
  AddHole({hole.first, range.first - hole.first});
  AddHole({range.end(), hole.end() - range.end()});
  return true;
}

std::vector<PageRange> FreeSpace::TakeAllWithin(PageRange range) {
  std::vector<PageRange> taken;
  auto hole = count_by_first_.upper_bound(range.first);
  if (hole != count_by_first_.begin()) --hole;
  for (; hole != count_by_first_.end() && hole->first < range.end(); ++hole) {
    const uint64_t first = std::max(hole->first, range.first);
    const uint64_t end = std::min(hole->first + hole->second, range.end());
    if (first < end) taken.push_back({first, end - first});
  }
  for (const PageRange& part : taken) Take(part);
  return taken;
}

void FreeSpace::Free(PageRange range) {
  if (const auto after = count_by_first_.find(range.end()); after != count_by_first_.end()) {
    range.count += after->second;
    RemoveHole({after->first, after->second});
  }
  if (auto before = count_by_first_.lower_bound(range.first); before != count_by_first_.begin()) {
    --before;
    if (const PageRange hole{before->first, before->second}; hole.end() == range.first) {
      range = {hole.first, hole.count + range.count};
      RemoveHole(hole);
    }
  }
  AddHole(range);
}

// Returns the largest hole if none has that many pages.
PageRange FreeSpace::BestFit(uint64_t pages, size_t first_zone) const {
  PageRange largest;
  for (size_t i = 0; i < zones_.size(); ++i) {
    const auto& holes = zones_[(first_zone + i) % zones_.size()].by_count_then_first;
    if (const auto best = holes.lower_bound({pages, 0}); best != holes.end()) {
      return {best->second, best->first};
    }
    if (!holes.empty() && holes.rbegin()->first > largest.count) {
      largest = {holes.rbegin()->second, holes.rbegin()->first};
    }
  }
  return largest;
}

void FreeSpace::AddHole(PageRange hole) {
  if (hole.count == 0) return;
  count_by_first_.emplace(hole.first, hole.count);
  for (Zone& zone : zones_) {
    const PageRange part = CommonPages(hole, zone.pages);
    if (part.count > 0) zone.by_count_then_first.emplace(part.count, part.first);
  }
  free_pages_ += hole.count;
}

void FreeSpace::RemoveHole(PageRange hole) {
  count_by_first_.erase(hole.first);
  for (Zone& zone : zones_) {
    const PageRange part = CommonPages(hole, zone.pages);
    zone.by_count_then_first.erase({part.count, part.first});
  }
  free_pages_ -= hole.count;
}

}  // namespace kvloft
