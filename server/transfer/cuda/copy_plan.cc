#include "server/transfer/cuda/copy_plan.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "common/size.h"

namespace kvloft {
namespace {

// Plain entries under kSmallPieceBytes are reported to reach a fraction of the link's speed, so
// such pieces become rows wherever they can. We assume that the cost of an entry is negligible from
// kLargePieceBytes on, and that between the two sizes a strided copy needs many rows to win.
constexpr uint64_t kSmallPieceBytes = 64 * kKiB;
constexpr uint64_t kLargePieceBytes = 256 * kKiB;
constexpr uint64_t kRowsToLeaveBatch = 16;

// Returns the fewest rows for which a strided copy of `range` is worthwhile.
uint64_t FewestRows(const DmaRange& range, const CopyAbilities& abilities) {
  if (!range.pinned) return UINT64_MAX;
  if (!abilities.batches || range.size_bytes < kSmallPieceBytes) return 2;
  return range.size_bytes < kLargePieceBytes ? kRowsToLeaveBatch : UINT64_MAX;
}

bool PitchesAreAllowed(const DmaRange& range, const CopyAbilities& abilities) {
  const auto [least, most] = std::minmax(range.device_pitch_bytes, range.host_pitch_bytes);
  return least >= range.size_bytes && most <= abilities.max_pitch_bytes;
}

// Returns the longest strided copy that starts with the first of `rows`, which are single and
// alike. A backward step wraps around to a pitch that is too large, which ends the copy.
DmaRange LeadingRows(absl::Span<const DmaRange> rows, const CopyAbilities& abilities) {
  DmaRange copy = rows.front();
  for (; copy.rows < rows.size(); ++copy.rows) {
    const DmaRange& previous = rows[copy.rows - 1];
    const DmaRange& row = rows[copy.rows];
    const uint64_t device_pitch = row.device - previous.device;
    const uint64_t host_pitch = row.host - previous.host;
    if (copy.rows == 1) {
      copy.device_pitch_bytes = device_pitch;
      copy.host_pitch_bytes = host_pitch;
      if (!PitchesAreAllowed(copy, abilities)) break;
    }
    if (device_pitch != copy.device_pitch_bytes || host_pitch != copy.host_pitch_bytes) break;
  }
  return copy;
}

// Moves the evenly spaced runs of `rows` into the plan, and returns the other rows.
std::vector<DmaRange> TakeRuns(absl::Span<const DmaRange> rows, const CopyAbilities& abilities,
                               CopyPlan& plan) {
  std::vector<DmaRange> rest;
  while (!rows.empty()) {
    const DmaRange copy = LeadingRows(rows, abilities);
    if (copy.rows >= FewestRows(copy, abilities)) {
      plan.strided.push_back(copy);
      rows.remove_prefix(copy.rows);
    } else {
      rest.push_back(rows.front());
      rows.remove_prefix(1);
    }
  }
  return rest;
}

// Any two rows are evenly spaced, provided that one follows the other on both sides. This moves
// such pairs into the plan, and returns the other rows.
std::vector<DmaRange> TakePairs(absl::Span<const DmaRange> rows, const CopyAbilities& abilities,
                                CopyPlan& plan) {
  std::vector<DmaRange> rest;
  for (const DmaRange& row : rows) {
    const DmaRange pair = rest.empty() ? row : LeadingRows({rest.back(), row}, abilities);
    if (pair.rows == 2) {
      plan.strided.push_back(pair);
      rest.pop_back();
    } else {
      rest.push_back(row);
    }
  }
  return rest;
}

// Plans single rows that have one size, one allocation and one stretch.
void PlanLikeRows(std::vector<DmaRange> rows, const CopyAbilities& abilities, CopyPlan& plan) {
  const uint64_t fewest_rows = FewestRows(rows.front(), abilities);
  if (rows.size() >= fewest_rows) rows = TakeRuns(rows, abilities, plan);
  if (fewest_rows == 2) {
    // Where layers lie too far apart to be rows, this brings the blocks of each layer together.
    std::ranges::sort(rows, {}, &DmaRange::device);
    rows = TakePairs(TakeRuns(rows, abilities, plan), abilities, plan);
  }
  for (const DmaRange& row : rows) {
    (abilities.batches && row.pinned ? plan.batched : plan.single)
        .Add(row.device, row.host, row.size_bytes);
  }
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

// Appends one range for each region, with a row for each of the evenly spaced `blocks`.
void AppendByRegion(absl::Span<const CopyRange> blocks, std::vector<CopyRange>& ranges) {
  for (uint32_t row = 0; row < blocks[0].rows; ++row) {
    CopyRange& range = ranges.emplace_back(RowOf(blocks[0], row));
    range.rows = blocks.size();
    range.region_pitch_bytes = blocks[1].region_offset_bytes - blocks[0].region_offset_bytes;
    range.host_pitch_bytes = blocks[1].host - blocks[0].host;
  }
}

// For layers that each have their own allocation. Appends to `by_region` the blocks that are better
// copied as the rows of each layer, and returns the other blocks.
std::vector<CopyRange> TakeBlocksAsRows(absl::Span<const CopyRange> blocks,
                                        const CopyAbilities& abilities,
                                        std::vector<CopyRange>& by_region) {
  std::vector<CopyRange> rest;
  for (size_t taken = 0; !blocks.empty(); blocks.remove_prefix(taken)) {
    const CopyRange& block = blocks.front();
    const uint64_t fewest_rows =
        FewestRows({.pinned = true, .size_bytes = block.size_bytes}, abilities);
    taken = EvenlySpaced(blocks);
    if (taken >= fewest_rows) {
      AppendByRegion(blocks.first(taken), by_region);
      continue;
    }
    taken = 1;
    if (fewest_rows == 2 && !rest.empty() && EvenlySpaced({rest.back(), block}) == 2) {
      AppendByRegion({rest.back(), block}, by_region);
      rest.pop_back();
    } else {
      rest.push_back(block);
    }
  }
  return rest;
}

// A fast path. Where each layer has its own allocation, a long prompt has a hundred thousand rows.
// They are joined for all layers at once, and those that cannot be go straight into the batch.
// Returns the ranges that are left to plan, none of which has `across_regions` set.
std::vector<CopyRange> BatchLoneRows(absl::Span<const DeviceRegion> regions,
                                     absl::Span<const CopyRange> ranges, StretchAt stretch_at,
                                     const CopyAbilities& abilities, PlainCopies& batch) {
  const bool lone = abilities.batches && LieApart(regions);
  std::vector<CopyRange> rest;
  // A block has several ranges if its layers differ in size. Only like ones can be joined.
  std::map<std::pair<uint32_t, uint64_t>, std::vector<CopyRange>> alike;
  for (const CopyRange& range : ranges) {
    (range.across_regions ? alike[{range.region, range.rows}] : rest).push_back(range);
  }
  HostStretch stretch;
  for (auto& [first_and_count, blocks] : alike) {
    if (lone) blocks = TakeBlocksAsRows(blocks, abilities, rest);
    if (lone) batch.Reserve(batch.size() + blocks.size() * first_and_count.second);
    for (const CopyRange& range : blocks) {
      for (uint32_t index = 0; index < range.rows; ++index) {
        const CopyRange row = RowOf(range, index);
        if (!stretch.Holds(row.host, 1)) stretch = stretch_at(row.host);
        if (lone && stretch.pinned && stretch.Holds(row.host, row.size_bytes)) {
          batch.Add(regions[row.region].begin + row.region_offset_bytes, row.host, row.size_bytes);
        } else {
          rest.push_back(row);
        }
      }
    }
  }
  return rest;
}

}  // namespace

CopyPlan PlanCopies(absl::Span<const DeviceRegion> regions, absl::Span<const CopyRange> ranges,
                    StretchAt stretch_at, const CopyAbilities& abilities) {
  CopyPlan plan;
  const std::vector<CopyRange> rest =
      BatchLoneRows(regions, ranges, stretch_at, abilities, plan.batched);
  AddToPlan(ResolveRanges(regions, rest, stretch_at), abilities, plan);
  return plan;
}

void AddToPlan(absl::Span<const DmaRange> ranges, const CopyAbilities& abilities, CopyPlan& plan) {
  // Collect the rows that the layout could not merge, and try again within each allocation.
  // Examples are layers in several regions of one allocation, layers of two sizes that alternate,
  // or the consecutive blocks of a layer that has its own allocation.
  std::map<std::tuple<uint64_t, const std::byte*, uint64_t>, std::vector<DmaRange>> alike;
  for (const DmaRange& range : ranges) {
    if (range.rows >= FewestRows(range, abilities) && PitchesAreAllowed(range, abilities)) {
      plan.strided.push_back(range);
    } else {
      AppendEachRow(range, alike[{range.allocation, range.stretch, range.size_bytes}]);
    }
  }
  for (auto& [likeness, rows] : alike) PlanLikeRows(std::move(rows), abilities, plan);
}

}  // namespace kvloft
