#include "server/arena/free_space.h"

#include <algorithm>

namespace kvloft {

FreeSpace::FreeSpace(uint64_t pages) { AddHole({0, pages}); }

std::vector<PageRange> FreeSpace::Holes() const {
  std::vector<PageRange> holes;
  holes.reserve(count_by_first_.size());
  for (const auto& [first, count] : count_by_first_) holes.push_back({first, count});
  return holes;
}

absl::InlinedVector<PageRange, 1> FreeSpace::Allocate(uint64_t pages) {
  absl::InlinedVector<PageRange, 1> ranges;
  while (pages > 0) {
    auto best = by_count_then_first_.lower_bound({pages, 0});
    if (best == by_count_then_first_.end()) --best;
    const PageRange hole{best->second, best->first};
    const PageRange taken{hole.first, std::min(hole.count, pages)};
    RemoveHole(hole);
    AddHole({taken.end(), hole.count - taken.count});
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

void FreeSpace::AddHole(PageRange hole) {
  if (hole.count == 0) return;
  count_by_first_.emplace(hole.first, hole.count);
  by_count_then_first_.emplace(hole.count, hole.first);
  free_pages_ += hole.count;
}

void FreeSpace::RemoveHole(PageRange hole) {
  count_by_first_.erase(hole.first);
  by_count_then_first_.erase({hole.count, hole.first});
  free_pages_ -= hole.count;
}

}  // namespace kvloft
