#include "server/transfer/cuda/copy_plan.h"

#include <algorithm>
#include <map>

#include "common/size.h"

namespace kvloft {
namespace {

// A call of its own costs about as much as several entries of a batch, and for large pieces the
// cost of an entry does not matter. So a 2D copy beats a batch only with many small rows.
constexpr uint64_t kRowsToLeaveBatch = 16;
constexpr uint64_t kLargePieceBytes = 128 * kKiB;

// The longest 2D copy that starts with the first of `ranges`. A step backwards wraps around to a
// pitch that is too large.
StridedCopy LeadingRows(absl::Span<const DmaRange> ranges, uint64_t max_pitch_bytes) {
  const DmaRange& first = ranges.front();
  StridedCopy copy{.first = first};
  for (; copy.rows < ranges.size(); ++copy.rows) {
    const DmaRange& previous = ranges[copy.rows - 1];
    const DmaRange& row = ranges[copy.rows];
    if (row.stretch != first.stretch || row.size_bytes != first.size_bytes) {
      break;
    }
    const uint64_t device_pitch = row.device - previous.device;
    const uint64_t host_pitch = row.host - previous.host;
    if (copy.rows == 1) {
      if (std::min(device_pitch, host_pitch) < first.size_bytes) break;
      if (std::max(device_pitch, host_pitch) > max_pitch_bytes) break;
      copy.device_pitch_bytes = device_pitch;
      copy.host_pitch_bytes = host_pitch;
    }
    if (device_pitch != copy.device_pitch_bytes || host_pitch != copy.host_pitch_bytes) break;
  }
  return copy;
}

void PlanAllocation(absl::Span<const DmaRange> rest, const CopyAbilities& abilities,
                    CopyPlan& plan) {
  while (!rest.empty()) {
    const DmaRange& range = rest.front();
    const bool batch = abilities.batches && range.pinned;
    StridedCopy copy;
    if (range.pinned && (!batch || range.size_bytes < kLargePieceBytes)) {
      copy = LeadingRows(rest, abilities.max_pitch_bytes);
    }
    if (copy.rows >= (batch ? kRowsToLeaveBatch : 2)) {
      plan.strided.push_back(copy);
      rest.remove_prefix(copy.rows);
    } else {
      (batch ? plan.batched : plan.single).push_back(range);
      rest.remove_prefix(1);
    }
  }
}

}  // namespace

CopyPlan PlanCopies(absl::Span<const DmaRange> ranges, const CopyAbilities& abilities) {
  // A 2D copy may not leave its allocation. Where each layer has one of its own, this also brings a
  // layer's blocks together.
  std::map<uint64_t, std::vector<DmaRange>> by_allocation;
  for (const DmaRange& range : ranges) by_allocation[range.allocation].push_back(range);
  CopyPlan plan;
  for (const auto& [allocation, its_ranges] : by_allocation) {
    PlanAllocation(its_ranges, abilities, plan);
  }
  return plan;
}

}  // namespace kvloft
