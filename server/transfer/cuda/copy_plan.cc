#include "server/transfer/cuda/copy_plan.h"

#include <algorithm>
#include <map>

#include "common/size.h"

namespace kvloft {
namespace {

// A strided copy is taken to cost as much as several plain entries of a batch, and for large pieces
// the cost of an entry does not matter. So it beats a batch only with many small rows.
constexpr uint64_t kRowsToLeaveBatch = 16;
constexpr uint64_t kLargePieceBytes = 256 * kKiB;

// The rows of `range` that are worth one strided copy, at least.
uint64_t FewestRows(const DmaRange& range, const CopyAbilities& abilities) {
  if (!range.pinned) return UINT64_MAX;
  if (!abilities.batches) return 2;
  return range.size_bytes < kLargePieceBytes ? kRowsToLeaveBatch : UINT64_MAX;
}

bool PitchesAreAllowed(const DmaRange& range, const CopyAbilities& abilities) {
  const auto [least, most] = std::minmax(range.device_pitch_bytes, range.host_pitch_bytes);
  return least >= range.size_bytes && most <= abilities.max_pitch_bytes;
}

// The longest strided copy that starts with the first of `rows`, which have one row each. A step
// backwards wraps around to a pitch that is too large.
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
      (abilities.batches && first.pinned ? plan.batched : plan.single).push_back(first);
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

// The first of the rows, as far as it lies within the stretch and its allocation, and with it the
// later ones that lie there whole.
DmaRange LeadingPart(DmaRange rows, const HostStretch& stretch, const DeviceRegion& region) {
  rows.allocation = *std::ranges::upper_bound(region.allocation_ends, rows.device);
  rows.stretch = stretch.begin;
  rows.pinned = stretch.pinned;
  const uint64_t host_room = stretch.size_bytes - (rows.host - stretch.begin);
  const uint64_t device_room = rows.allocation - rows.device;
  rows.rows = RowsWithin(host_room, rows.rows, rows.size_bytes, rows.host_pitch_bytes);
  if (rows.rows > 0) {
    rows.rows = RowsWithin(device_room, rows.rows, rows.size_bytes, rows.device_pitch_bytes);
  }
  rows.rows = std::max<uint64_t>(rows.rows, 1);
  rows.size_bytes = std::min({rows.size_bytes, host_room, device_room});
  return rows;
}

}  // namespace

std::vector<DmaRange> ResolveRanges(absl::Span<const DeviceRegion> regions,
                                    absl::Span<const CopyRange> ranges,
                                    absl::FunctionRef<HostStretch(const std::byte*)> stretch_at) {
  std::vector<DmaRange> resolved;
  resolved.reserve(ranges.size());
  HostStretch stretch;
  for (const CopyRange& range : ranges) {
    const DeviceRegion& region = regions[range.region];
    // Within a row that was cut, `at` is above 0.
    for (uint64_t row = 0, at = 0; row < range.rows;) {
      const DmaRange rest{
          .device = region.begin + range.region_offset_bytes + row * range.region_pitch_bytes + at,
          .host = range.host + row * range.host_pitch_bytes + at,
          .size_bytes = range.size_bytes - at,
          .rows = at == 0 ? range.rows - row : 1,
          .device_pitch_bytes = range.region_pitch_bytes,
          .host_pitch_bytes = range.host_pitch_bytes};
      if (reinterpret_cast<uintptr_t>(rest.host) - reinterpret_cast<uintptr_t>(stretch.begin) >=
          stretch.size_bytes) {
        stretch = stretch_at(rest.host);
      }
      const DmaRange& part = resolved.emplace_back(LeadingPart(rest, stretch, region));
      at = part.size_bytes == rest.size_bytes ? 0 : at + part.size_bytes;
      if (at == 0) row += part.rows;
    }
  }
  return resolved;
}

CopyPlan PlanCopies(absl::Span<const DmaRange> ranges, const CopyAbilities& abilities) {
  CopyPlan plan;
  // Rows that no layout could join, such as layers in several regions of one allocation, or a
  // layer's consecutive blocks in an allocation of its own.
  std::map<uint64_t, std::vector<DmaRange>> rows_by_allocation;
  for (const DmaRange& range : ranges) {
    if (range.rows >= FewestRows(range, abilities) && PitchesAreAllowed(range, abilities)) {
      plan.strided.push_back(range);
    } else {
      AppendEachRow(range, rows_by_allocation[range.allocation]);
    }
  }
  (abilities.batches ? plan.batched : plan.single).reserve(ranges.size() - plan.strided.size());
  for (const auto& [allocation, rows] : rows_by_allocation) PlanAllocation(rows, abilities, plan);
  return plan;
}

}  // namespace kvloft
