// From a layout to descriptors, with no driver.
#include <algorithm>
#include <array>
#include <map>
#include <numeric>
#include <random>

#include "server/transfer/cuda/copy_plan.h"
#include "server/transfer/layout.h"
#include "tests/support/testing.h"

namespace kvloft {
namespace {

constexpr uint64_t kRegionBytes = 40000;
constexpr uint32_t kBlockCount = 6;

using ByteMap = std::map<std::byte*, uint64_t>;  // From the host's address to the device's.

// Two pieces of up to 20 layers each, which sometimes continue each other.
LayoutSpec RandomLayout(std::mt19937& random, uint64_t& part_bytes) {
  LayoutSpec spec{2, kBlockCount, {}};
  const uint64_t size = 1 + random() % 6;
  const uint64_t part_stride = size * (1 + random() % 2);
  const uint64_t repeat_stride = random() % 2 == 0 ? size : 200;
  part_bytes = 0;
  for (uint64_t offset = 0; spec.pieces.size() < 2;) {
    const uint32_t repeat = 1 + random() % 20;
    spec.pieces.push_back(
        {.region = random() % 4 == 0 ? 1U : 0U,
         .offset_bytes = offset,
         .block_stride_bytes = repeat_stride == size ? 300 : size + (random() % 4 == 0),
         .size_bytes = size,
         .part_offset_bytes = part_bytes,
         .repeat = repeat,
         .repeat_stride_bytes = repeat_stride,
         .part_stride_bytes = part_stride,
         .load_only = random() % 4 == 0});
    offset += repeat * repeat_stride + (random() % 4 == 0);
    part_bytes += repeat * part_stride + (random() % 4 == 0);
  }
  return spec;
}

std::vector<DmaRange> RangesOf(const PlainCopies& copies) {
  std::vector<DmaRange> ranges(copies.size());
  for (size_t i = 0; i < ranges.size(); ++i) {
    ranges[i] = {.device = copies.devices[i],
                 .host = reinterpret_cast<std::byte*>(copies.hosts[i]),
                 .size_bytes = copies.sizes[i]};
  }
  return ranges;
}

// Also checks each descriptor against what the driver allows.
ByteMap BytesOfPlan(const CopyPlan& plan, const CopyChoices& choices, StretchAt stretch_at,
                    uint64_t allocation_bytes) {
  ByteMap bytes;
  const std::vector<DmaRange> batched = RangesOf(plan.batched);
  const std::vector<DmaRange> single = RangesOf(plan.single);
  EXPECT_TRUE(choices.batches || (batched.empty() && plan.strided.empty()));
  for (const auto* list : {&batched, &single, &plan.strided, &plan.two_d}) {
    for (const DmaRange& range : *list) {
      EXPECT_EQ(range.rows > 1, list == &plan.strided || list == &plan.two_d);
      EXPECT_TRUE(stretch_at(range.host).pinned || list == &single);
      EXPECT_TRUE(range.rows == 1 || range.device_pitch_bytes <= choices.max_pitch_bytes);
      for (uint64_t at = 0; at < range.rows * range.size_bytes; ++at) {
        const uint64_t row = at / range.size_bytes;
        std::byte* host = range.host + row * range.host_pitch_bytes + at % range.size_bytes;
        const uint64_t device =
            range.device + row * range.device_pitch_bytes + at % range.size_bytes;
        EXPECT_TRUE(bytes.emplace(host, device).second &&
                    stretch_at(host).begin == stretch_at(range.host).begin &&
                    device / allocation_bytes == range.device / allocation_bytes);
      }
    }
  }
  return bytes;
}

// Plans one chunk, in a pool that is cut into random stretches, and compares with plain ranges.
CopyPlan CheckedPlan(std::mt19937& random, const Layout& layout, absl::Span<const int32_t> blocks,
                     uint32_t region_count, uint64_t allocation_bytes, uint64_t stretch_bytes) {
  const uint64_t chunk_bytes = blocks.size() * layout.part_bytes();
  std::vector<std::byte> pool(chunk_bytes + 1);
  const size_t cut = 1 + random() % (chunk_bytes - 1);
  const std::vector<Bytes> chunk = {absl::MakeSpan(pool).last(cut),
                                    absl::MakeSpan(pool).first(chunk_bytes - cut)};
  const Direction direction = random() % 2 == 0 ? Direction::kToEngine : Direction::kFromEngine;
  std::vector<DeviceRegion> regions(region_count);
  for (uint64_t begin = 0; DeviceRegion & region : regions) {
    region = {begin, {(begin / allocation_bytes + 1) * allocation_bytes}};
    begin += kRegionBytes;
    std::vector<uint64_t>& ends = region.allocation_ends;
    while (ends.back() < begin) ends.push_back(ends.back() + allocation_bytes);
  }
  const auto stretch_at = [&](const std::byte* host) {
    const uint64_t index = (host - pool.data()) / stretch_bytes;
    return HostStretch{&pool[index * stretch_bytes], stretch_bytes, index % 3 != 2};
  };
  CopyChoices choices{random() % 3 != 0, random() % 4 == 0 ? 100U : 1000U};
  if (random() % 4 == 0) choices.forced = kCopyWays.at(random() % kCopyWays.size());
  for (const CopyWay way : kCopyWays) choices.disabled[way] = random() % 8 == 0;

  std::vector<CopyRange> plain;
  std::vector<CopyRange> rows;
  layout.Plan(direction, blocks, chunk, plain);
  layout.PlanRows(direction, blocks, chunk, rows);
  ByteMap expected;
  for (const CopyRange& range : plain) {
    for (uint64_t at = 0; at < range.size_bytes; ++at) {
      expected[range.host + at] = regions[range.region].begin + range.region_offset_bytes + at;
    }
  }
  CopyPlan plan = PlanCopies(regions, rows, stretch_at, choices);
  EXPECT_TRUE(BytesOfPlan(plan, choices, stretch_at, allocation_bytes) == expected);
  return plan;
}

TEST(Rows, MoveTheSameBytesAsPlainRangesWhereverMemoryIsCut) {
  std::mt19937 random(7);
  size_t strided = 0;
  for (int round = 0; round < 500 && !HasFailure(); ++round) {
    SCOPED_TRACE(round);
    uint64_t part_bytes = 0;
    const LayoutSpec spec = RandomLayout(random, part_bytes);
    const Layout layout = Must(Layout::Create(spec, 2 * part_bytes, {kRegionBytes, kRegionBytes}));
    const std::vector<int32_t> blocks = {static_cast<int32_t>(random() % kBlockCount) - 1, 5};
    const uint64_t allocation_bytes = random() % 2 == 0 ? 2 * kRegionBytes : 50 + random() % 3000;
    const uint64_t stretch_bytes = 1 + random() % 400;
    strided +=
        CheckedPlan(random, layout, blocks, 2, allocation_bytes, stretch_bytes).strided.size();
  }
  EXPECT_GT(strided, 200U);
}

constexpr uint32_t kLayerCount = 20;
constexpr uint32_t kChunkBlocks = 40;
constexpr uint64_t kLayerBytes = 4;

LayoutSpec RegionForEachLayer() {
  LayoutSpec spec{kChunkBlocks, 4 * kChunkBlocks, {}};
  for (uint32_t layer = 0; layer < kLayerCount; ++layer) {
    spec.pieces.push_back({.region = layer,
                           .block_stride_bytes = 2 * kLayerBytes,
                           .size_bytes = kLayerBytes,
                           .part_offset_bytes = layer * kLayerBytes});
  }
  return spec;
}

Layout LayoutOfLayers(const LayoutSpec& spec) {
  return Must(Layout::Create(spec, kChunkBlocks * kLayerCount * kLayerBytes,
                             std::vector<uint64_t>(kLayerCount, kRegionBytes)));
}

TEST(Rows, AcrossRegionsMoveTheSameBytesAsPlainRanges) {
  std::mt19937 random(8);
  size_t batched = 0;
  for (int round = 0; round < 200 && !HasFailure(); ++round) {
    SCOPED_TRACE(round);
    LayoutSpec spec = RegionForEachLayer();
    const auto any_piece = [&]() -> PieceSpec& { return spec.pieces[random() % kLayerCount]; };
    if (random() % 3 == 0) any_piece().offset_bytes = 2000;
    if (random() % 3 == 0) any_piece().load_only = true;
    if (random() % 3 == 0) std::swap(any_piece().region, any_piece().region);
    // Runs of evenly spaced blocks, upwards or downwards, and now and then a hole.
    std::vector<int32_t> blocks(kChunkBlocks);
    for (int32_t id = 0, step = 0; int32_t& block : blocks) {
      if (step == 0 || random() % 20 == 0) step = 1 + random() % 3;
      block = random() % 50 == 0 ? -1 : id += step;
    }
    if (random() % 4 == 0) std::ranges::reverse(blocks);
    const std::array<uint64_t, 4> allocations = {kRegionBytes, kRegionBytes, 3 * kRegionBytes, 333};
    const uint64_t allocation_bytes = allocations.at(random() % allocations.size());
    const uint64_t stretch_bytes = 1 + random() % 4000;
    batched += CheckedPlan(random, LayoutOfLayers(spec), blocks, kLayerCount, allocation_bytes,
                           stretch_bytes)
                   .batched.size();
  }
  EXPECT_GT(batched, 10000U);
}

TEST(Rows, AcrossRegionsAreJoinedByBlockInOneAllocationAndByLayerInSeveral) {
  std::vector<std::byte> chunk(kChunkBlocks * kLayerCount * kLayerBytes);
  const auto stretch_at = [&](const std::byte*) {
    return HostStretch{chunk.data(), chunk.size(), true};
  };
  std::vector<int32_t> blocks(kChunkBlocks);
  std::iota(blocks.begin(), blocks.end(), 0);
  std::vector<CopyRange> ranges;
  LayoutOfLayers(RegionForEachLayer())
      .PlanRows(Direction::kToEngine, blocks, {absl::MakeSpan(chunk)}, ranges);
  EXPECT_EQ(ranges.size(), kChunkBlocks);
  for (const bool apart : {false, true}) {
    std::vector<DeviceRegion> regions(kLayerCount);
    for (uint32_t i = 0; i < kLayerCount; ++i) {
      regions[i] = {i * kRegionBytes, {(apart ? i + 1 : kLayerCount) * kRegionBytes}};
    }
    const CopyPlan plan = PlanCopies(regions, ranges, stretch_at, {true, kRegionBytes});
    EXPECT_EQ(plan.strided.size(), apart ? kLayerCount : kChunkBlocks);
    EXPECT_EQ(plan.batched.size() + plan.single.size(), 0U);
  }
}

TEST(Rows, AllLayersOfABlockAreOneRangeFromTheStart) {
  const PieceSpec layers{.block_stride_bytes = 8,
                         .size_bytes = 8,
                         .repeat = 80,
                         .repeat_stride_bytes = 400,
                         .part_stride_bytes = 64};
  const Layout layout = Must(Layout::Create({1, kBlockCount, {layers}}, 80 * 64, {kRegionBytes}));
  std::vector<std::byte> chunk(80 * 64);
  std::vector<CopyRange> ranges;
  layout.PlanRows(Direction::kToEngine, {3}, {absl::MakeSpan(chunk)}, ranges);
  ASSERT_EQ(ranges.size(), 1U);
  EXPECT_EQ(ranges[0].rows, 80U);
}

}  // namespace
}  // namespace kvloft
