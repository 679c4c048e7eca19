#include "server/transfer/cuda/copy_plan.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "common/size.h"

namespace kvloft {
namespace {

// We assume that a strided copy costs as much as several plain entries of a batch, and that the
// cost of an entry is negligible for large pieces. So a strided copy beats a batch only when it has
// many small rows.
constexpr uint64_t kRowsToLeaveBatch = 16;
constexpr uint64_t kLargePieceBytes = 256 * kKiB;

// Returns the fewest rows for which a strided copy of `range` is worthwhile.
uint64_t FewestRows(const DmaRange& range, const CopyAbilities& abilities) {
  if (!range.pinned) return UINT64_MAX;
  if (!abilities.batches) return 2;
  return range.size_bytes < kLargePieceBytes ? kRowsToLeaveBatch : UINT64_MAX;
}

bool PitchesAreAllowed(const DmaRange& range, const CopyAbilities& abilities) {
  const auto [least, most] = std::minmax(range.device_pitch_bytes, range.host_pitch_bytes);
  return least >= range.size_bytes && most <= abilities.max_pitch_bytes;
}

// Returns the longest strided copy that starts with the first of `rows`, each of which is a single
// row. A backward step wraps around to a pitch that is too large, which ends the copy.
DmaRange LeadingRows(absl::Span<const DmaRange> rows, const CopyAbilities& abilities) {
  DmaRange copy = rows.front();
  for (; copy.rows < rows.size(); ++copy.rows) {
    const DmaRange& previous = rows[copy.rows - 1];
    const DmaRange& row = rows[copy.rows];
    if (row.stretch != copy.stretch || row.size_bytes != copy.size_bytes) break;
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

void PlanAllocation(absl::Span<const DmaRange> rest, const CopyAbilities& abilities,
                    CopyPlan& plan) {
  while (!rest.empty()) {
    const DmaRange& first = rest.front();
    const uint64_t fewest_rows = FewestRows(first, abilities);
    const DmaRange copy = rest.size() >= fewest_rows ? LeadingRows(rest, abilities) : first;
    if (copy.rows >= fewest_rows) {
      plan.strided.push_back(copy);
      rest.remove_prefix(copy.rows);
    } else {
      (abilities.batches && first.pinned ? plan.batched : plan.single)
          .Add(first.device, first.host, first.size_bytes);
      rest.remove_prefix(1);
    }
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

// A fast path. Where each layer has its own allocation, a long prompt has a hundred thousand rows
// that cannot be merged, so they go straight into the batch. Returns the other ranges, none of
// which has `across_regions` set.
std::vector<CopyRange> BatchLoneRows(absl::Span<const DeviceRegion> regions,
                                     absl::Span<const CopyRange> ranges, StretchAt stretch_at,
                                     const CopyAbilities& abilities, PlainCopies& batch) {
  const bool lone = abilities.batches && LieApart(regions);
  size_t rows_across = 0;
  for (const CopyRange& range : ranges) rows_across += range.across_regions ? range.rows : 0;
  if (lone) batch.Reserve(rows_across);
  std::vector<CopyRange> rest;
  HostStretch stretch;
  for (size_t taken = 0; !ranges.empty(); ranges.remove_prefix(taken)) {
    const CopyRange range = ranges.front();
    taken = 1;
    if (!range.across_regions) {
      rest.push_back(range);
    } else if (const size_t even = lone ? EvenlySpaced(ranges) : 1; even >= kRowsToLeaveBatch) {
      taken = even;
      AppendByRegion(ranges.first(even), rest);
    } else {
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
  // Examples are layers in several regions of one allocation, or the consecutive blocks of a layer
  // that has its own allocation.
  std::map<uint64_t, std::vector<DmaRange>> rows_by_allocation;
  for (const DmaRange& range : ranges) {
    if (range.rows >= FewestRows(range, abilities) && PitchesAreAllowed(range, abilities)) {
      plan.strided.push_back(range);
    } else {
      AppendEachRow(range, rows_by_allocation[range.allocation]);
    }
  }
  for (const auto& [allocation, rows] : rows_by_allocation) PlanAllocation(rows, abilities, plan);
}

}  // namespace kvloft
