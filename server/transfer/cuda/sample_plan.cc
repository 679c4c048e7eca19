#include "server/transfer/cuda/sample_plan.h"

#include <cstddef>
#include <vector>

namespace kvloft {

BytesByShape SampleShapes(absl::Span<const DeviceRegion> regions, absl::Span<const Layout> layouts,
                          const CopyChoices& choices) {
  // This address stands for pinned memory, and is never read.
  auto* const host = reinterpret_cast<std::byte*>(uintptr_t{1} << 40);
  BytesByShape shapes;
  for (const Layout& layout : layouts) {
    std::vector<int32_t> blocks;
    for (const uint32_t id : {0, 5, 2, 9}) {
      if (id < layout.block_count()) blocks.push_back(static_cast<int32_t>(id));
    }
    const Bytes chunk(host, blocks.size() * layout.part_bytes());
    std::vector<CopyRange> ranges;
    layout.PlanRows(Direction::kToEngine, blocks, {chunk}, ranges);
    const auto stretch_at = [&](const std::byte*) { return HostStretch{host, chunk.size(), true}; };
    const CopyPlan plan = PlanCopies(regions, ranges, stretch_at, choices);
    for (const PlainCopies* list : {&plan.batched, &plan.single}) {
      for (const size_t size_bytes : list->sizes) shapes[{size_bytes, 1}] += size_bytes;
    }
    for (const std::vector<DmaRange>* list : {&plan.strided, &plan.two_d}) {
      for (const DmaRange& range : *list) {
        shapes[{range.size_bytes, range.rows}] += range.rows * range.size_bytes;
      }
    }
  }
  return shapes;
}

double ExpectedSpeed(const BytesByShape& shapes, const CopyChoices& choices) {
  double total_bytes = 0;
  double seconds = 0;
  for (const auto& [shape, size_bytes] : shapes) {
    const auto [row_bytes, rows] = shape;
    const double speed = choices.SpeedsFor(row_bytes, rows)[choices.WayFor(row_bytes, rows)];
    if (speed == 0) return 0;
    total_bytes += static_cast<double>(size_bytes);
    seconds += static_cast<double>(size_bytes) / speed;
  }
  return shapes.empty() ? 0 : total_bytes / seconds;
}

}  // namespace kvloft
