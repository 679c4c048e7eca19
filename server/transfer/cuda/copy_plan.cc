#include "server/transfer/cuda/copy_plan.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <tuple>
#include <utility>

namespace kvloft {
namespace {

PlainCopies& PlainListFor(CopyWay way, CopyPlan& plan) {
  return way == CopyWay::kBatch ? plan.batched : plan.single;
}

std::vector<DmaRange>& StridedListFor(CopyWay way, CopyPlan& plan) {
  return way == CopyWay::kStridedBatch ? plan.strided : plan.two_d;
}

bool PitchesAreAllowed(const DmaRange& range, const CopyChoices& choices) {
  const auto [least, most] = std::minmax(range.device_pitch_bytes, range.host_pitch_bytes);
  return least >= range.size_bytes && most <= choices.max_pitch_bytes;
}

// Returns the longest strided copy that starts with the first of `rows`, which are single and
// alike. A backward step wraps around to a pitch that is too large, which ends the copy.
DmaRange LeadingRows(absl::Span<const DmaRange> rows, const CopyChoices& choices) {
  DmaRange copy = rows.front();
  for (; copy.rows < rows.size(); ++copy.rows) {
    const DmaRange& previous = rows[copy.rows - 1];
    const DmaRange& row = rows[copy.rows];
    const uint64_t device_pitch = row.device - previous.device;
    const uint64_t host_pitch = row.host - previous.host;
    if (copy.rows == 1) {
      copy.device_pitch_bytes = device_pitch;
      copy.host_pitch_bytes = host_pitch;
      if (!PitchesAreAllowed(copy, choices)) break;
    }
    if (device_pitch != copy.device_pitch_bytes || host_pitch != copy.host_pitch_bytes) break;
  }
  return copy;
}

// Adds `range` to the plan as one strided copy, if that is its way.
bool TakeStrided(const DmaRange& range, const CopyChoices& choices, CopyPlan& plan) {
  if (range.rows == 1 || !range.pinned || !PitchesAreAllowed(range, choices)) return false;
  const CopyWay way = choices.WayFor(range.size_bytes, range.rows);
  if (IsStrided(way)) StridedListFor(way, plan).push_back(range);
  return IsStrided(way);
}

// Moves the evenly spaced runs of `rows` into the plan, and returns the other rows.
std::vector<DmaRange> TakeRuns(absl::Span<const DmaRange> rows, const CopyChoices& choices,
                               CopyPlan& plan) {
  std::vector<DmaRange> rest;
  for (size_t taken = 0; !rows.empty(); rows.remove_prefix(taken)) {
    const DmaRange run = LeadingRows(rows, choices);
    taken = run.rows;
    if (TakeStrided(run, choices, plan)) continue;
    if (taken > 1) --taken;  // The last row may begin a longer run.
    rest.insert(rest.end(), rows.begin(), rows.begin() + taken);
  }
  return rest;
}

// Any two rows are evenly spaced, provided that one follows the other on both sides. This moves
// such pairs into the plan, and returns the other rows.
std::vector<DmaRange> TakePairs(absl::Span<const DmaRange> rows, const CopyChoices& choices,
                                CopyPlan& plan) {
  std::vector<DmaRange> rest;
  for (const DmaRange& row : rows) {
    if (!rest.empty() && TakeStrided(LeadingRows({rest.back(), row}, choices), choices, plan)) {
      rest.pop_back();
    } else {
      rest.push_back(row);
    }
  }
  return rest;
}

// Plans single rows that have one size, one allocation and one stretch.
void PlanLikeRows(std::vector<DmaRange> rows, const CopyChoices& choices, CopyPlan& plan) {
  const DmaRange first = rows.front();
  if (first.pinned) rows = TakeRuns(rows, choices, plan);
  if (first.pinned && IsStrided(choices.WayFor(first.size_bytes, rows.size()))) {
    // Where layers lie too far apart to be rows, this brings the blocks of each layer together.
    std::ranges::sort(rows, {}, &DmaRange::device);
    rows = TakePairs(TakeRuns(rows, choices, plan), choices, plan);
  }
  PlainCopies& plain =
      PlainListFor(first.pinned ? choices.WayFor(first.size_bytes, 1) : CopyWay::kSingle, plan);
  for (const DmaRange& row : rows) plain.Add(row.device, row.host, row.size_bytes);
}

void AppendEachRow(const DmaRange& range, std::vector<DmaRange>& rows) {
  for (uint64_t row = 0; row < range.rows; ++row) {
    rows.push_back({range.allocation, range.stretch, range.pinned,
                    range.device + row * range.device_pitch_bytes,
                    range.host + row * range.host_pitch_bytes, range.size_bytes});
  }
}

// Returns the leading part of `rows` that lies within one stretch and one allocation: as many whole
// rows as fit, or else the start of the first row.
DmaRange LeadingPart(DmaRange rows, const HostStretch& stretch, const DeviceRegion& region) {
  rows.allocation = *std::ranges::upper_bound(region.allocation_ends, rows.device);
  rows.stretch = stretch.begin;
  rows.pinned = stretch.pinned;
  const uint64_t host_bytes = stretch.size_bytes - (rows.host - stretch.begin);
  const uint64_t device_bytes = rows.allocation - rows.device;
  rows.rows = RowsWithin(host_bytes, rows.rows, rows.size_bytes, rows.host_pitch_bytes);
  if (rows.rows > 0) {
    rows.rows = RowsWithin(device_bytes, rows.rows, rows.size_bytes, rows.device_pitch_bytes);
  }
  rows.rows = std::max<uint64_t>(rows.rows, 1);
  rows.size_bytes = std::min({rows.size_bytes, host_bytes, device_bytes});
  return rows;
}

// Resolves the ranges to device addresses, and cuts them where stretches and allocations end. None
// of `ranges` may have `across_regions` set.
std::vector<DmaRange> ResolveRanges(absl::Span<const DeviceRegion> regions,
                                    absl::Span<const CopyRange> ranges, StretchAt stretch_at) {
  std::vector<DmaRange> resolved;
  resolved.reserve(ranges.size());
  HostStretch stretch;
  for (const CopyRange& range : ranges) {
    const DeviceRegion& region = regions[range.region];
    // `at` is the offset within the current row. It is above 0 only in a row that was cut.
    for (uint64_t row = 0, at = 0; row < range.rows;) {
      const DmaRange rest{
          .device = region.begin + range.region_offset_bytes + row * range.region_pitch_bytes + at,
          .host = range.host + row * range.host_pitch_bytes + at,
          .size_bytes = range.size_bytes - at,
          .rows = at == 0 ? range.rows - row : 1,
          .device_pitch_bytes = range.region_pitch_bytes,
          .host_pitch_bytes = range.host_pitch_bytes};
      if (!stretch.Holds(rest.host, 1)) stretch = stretch_at(rest.host);
      const DmaRange& part = resolved.emplace_back(LeadingPart(rest, stretch, region));
      at = part.size_bytes == rest.size_bytes ? 0 : at + part.size_bytes;
      if (at == 0) row += part.rows;
    }
  }
  return resolved;
}

// Returns one row of a range that has `across_regions` set.
CopyRange RowOf(const CopyRange& range, uint32_t row) {
  return {range.region + row, range.region_offset_bytes, range.host + row * range.host_pitch_bytes,
          range.size_bytes};
}

// Returns whether each region lies within one allocation, and in another one than its neighbours.
bool LieApart(absl::Span<const DeviceRegion> regions) {
  uint64_t previous_end = 0;
  return std::ranges::all_of(regions, [&](const DeviceRegion& region) {
    const std::vector<uint64_t>& ends = region.allocation_ends;
    return ends.size() == 1 && std::exchange(previous_end, ends[0]) != ends[0];
  });
}

// Counts the leading ranges that repeat the first one at constant steps on both sides, as
// consecutive blocks do.
size_t EvenlySpaced(absl::Span<const CopyRange> ranges) {
  const auto shape = [](const CopyRange& range) {
    return std::tuple(range.across_regions, range.region, range.rows, range.size_bytes,
                      range.host_pitch_bytes);
  };
  const auto step_to = [&](size_t i) {
    return std::pair<int64_t, int64_t>(
        ranges[i].region_offset_bytes - ranges[i - 1].region_offset_bytes,
        ranges[i].host - ranges[i - 1].host);
  };
  size_t count = 1;
  for (; count < ranges.size() && shape(ranges[count]) == shape(ranges[0]); ++count) {
    const auto step = step_to(count);
    if (step != step_to(1) || std::min(step.first, step.second) <= 0) break;
  }
  return count;
}

// A fast path for ranges that have `across_regions` set. Where each layer has its own allocation, a
// long prompt has a hundred thousand rows. So blocks are joined for all their layers at once, and
// the descriptors go straight into the plan.
class LayerPlanner {
 public:
  // What the fast path cannot take is appended to `rest`, without `across_regions`.
  LayerPlanner(absl::Span<const DeviceRegion> regions, StretchAt stretch_at,
               const CopyChoices& choices, CopyPlan& plan, std::vector<CopyRange>& rest)
      : regions_(regions),
        apart_(LieApart(regions)),
        stretch_at_(stretch_at),
        choices_(choices),
        plan_(plan),
        rest_(rest) {}

  // Each of `blocks` is the same layers of another block.
  void Add(absl::Span<const CopyRange> blocks) {
    rows_added_ += blocks.size() * blocks.front().rows;
    std::vector<CopyRange> alone;
    for (size_t taken = 0; !blocks.empty(); blocks.remove_prefix(taken)) {
      taken = EvenlySpaced(blocks);
      if (AddAsRows(blocks.first(taken))) continue;
      if (taken > 1) --taken;  // The last block may begin a longer run.
      for (const CopyRange& block : blocks.first(taken)) {
        const bool follows = !alone.empty() && EvenlySpaced({alone.back(), block}) == 2;
        if (follows && AddAsRows({alone.back(), block})) {
          alone.pop_back();
        } else {
          alone.push_back(block);
        }
      }
    }
    for (const CopyRange& block : alone) AddPlain(block);
  }

 private:
  bool InOnePinnedStretch(const std::byte* host, uint64_t size_bytes) {
    if (!stretch_.Holds(host, 1)) stretch_ = stretch_at_(host);
    return stretch_.pinned && stretch_.Holds(host, size_bytes);
  }

  // Adds a strided copy for each layer, with a row for each of the evenly spaced `blocks`, if that
  // is their way.
  bool AddAsRows(absl::Span<const CopyRange> blocks) {
    if (!apart_ || blocks.size() == 1) return false;
    const CopyRange& first = blocks[0];
    DmaRange rows{.pinned = true,
                  .size_bytes = first.size_bytes,
                  .rows = blocks.size(),
                  .device_pitch_bytes = blocks[1].region_offset_bytes - first.region_offset_bytes,
                  .host_pitch_bytes = static_cast<uint64_t>(blocks[1].host - first.host)};
    const CopyWay way = choices_.WayFor(rows.size_bytes, rows.rows);
    if (!IsStrided(way) || !PitchesAreAllowed(rows, choices_)) return false;
    const uint64_t host_bytes = (rows.rows - 1) * rows.host_pitch_bytes + rows.size_bytes;
    // The end of a stretch would only cut a pair apart again.
    if (rows.rows == 2 && !InOnePinnedStretch(first.host, host_bytes)) return false;
    std::vector<DmaRange>& strided = StridedListFor(way, plan_);
    strided.reserve(rows_added_ / 2);
    for (uint32_t layer = 0; layer < first.rows; ++layer) {
      const CopyRange row = RowOf(first, layer);
      if (InOnePinnedStretch(row.host, host_bytes)) {
        rows.device = regions_[row.region].begin + row.region_offset_bytes;
        rows.host = row.host;
        strided.push_back(rows);
      } else {
        rest_.push_back({row.region, row.region_offset_bytes, row.host, row.size_bytes, rows.rows,
                         rows.device_pitch_bytes, rows.host_pitch_bytes});
      }
    }
    return true;
  }

  void AddPlain(const CopyRange& block) {
    PlainCopies& plain = PlainListFor(choices_.WayFor(block.size_bytes, 1), plan_);
    plain.Reserve(rows_added_);
    for (uint32_t layer = 0; layer < block.rows; ++layer) {
      const CopyRange row = RowOf(block, layer);
      if (apart_ && InOnePinnedStretch(row.host, row.size_bytes)) {
        plain.Add(regions_[row.region].begin + row.region_offset_bytes, row.host, row.size_bytes);
      } else {
        rest_.push_back(row);
      }
    }
  }

  const absl::Span<const DeviceRegion> regions_;
  const bool apart_;
  const StretchAt stretch_at_;
  const CopyChoices& choices_;
  CopyPlan& plan_;
  std::vector<CopyRange>& rest_;
  HostStretch stretch_;
  size_t rows_added_ = 0;  // It bounds the number of descriptors.
};

}  // namespace

uint64_t CopyPlan::BytesBy(CopyWay way) const {
  if (!IsStrided(way)) {
    const std::vector<size_t>& sizes = (way == CopyWay::kBatch ? batched : single).sizes;
    return std::accumulate(sizes.begin(), sizes.end(), uint64_t{0});
  }
  uint64_t size_bytes = 0;
  for (const DmaRange& range : way == CopyWay::kStridedBatch ? strided : two_d) {
    size_bytes += range.rows * range.size_bytes;
  }
  return size_bytes;
}

CopyPlan PlanCopies(absl::Span<const DeviceRegion> regions, absl::Span<const CopyRange> ranges,
                    StretchAt stretch_at, const CopyChoices& choices) {
  std::vector<CopyRange> rest;
  // A block has several ranges if its layers differ in size. Only like ones can be joined.
  std::map<std::pair<uint32_t, uint64_t>, std::vector<CopyRange>> alike;
  for (const CopyRange& range : ranges) {
    (range.across_regions ? alike[{range.region, range.rows}] : rest).push_back(range);
  }
  CopyPlan plan;
  LayerPlanner layers(regions, stretch_at, choices, plan, rest);
  for (const auto& [likeness, blocks] : alike) layers.Add(blocks);
  AddToPlan(ResolveRanges(regions, rest, stretch_at), choices, plan);
  return plan;
}

void AddToPlan(absl::Span<const DmaRange> ranges, const CopyChoices& choices, CopyPlan& plan) {
  // Collect the rows that the layout could not merge, and try again within each allocation.
  // Examples are layers in several regions of one allocation, layers of two sizes that alternate,
  // or the consecutive blocks of a layer that has its own allocation.
  std::map<std::tuple<uint64_t, const std::byte*, uint64_t>, std::vector<DmaRange>> alike;
  for (const DmaRange& range : ranges) {
    if (!TakeStrided(range, choices, plan)) {
      AppendEachRow(range, alike[{range.allocation, range.stretch, range.size_bytes}]);
    }
  }
  for (auto& [likeness, rows] : alike) PlanLikeRows(std::move(rows), choices, plan);
}

}  // namespace kvloft
