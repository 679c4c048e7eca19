// From a layout to descriptors, with no driver.
#include <map>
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

// Also checks each descriptor against what the driver allows.
ByteMap BytesOfPlan(const CopyPlan& plan, const CopyAbilities& abilities, const std::byte* pool,
                    uint64_t stretch_bytes, uint64_t allocation_bytes) {
  ByteMap bytes;
  for (const auto* list : {&plan.batched, &plan.single, &plan.strided}) {
    for (const DmaRange& range : *list) {
      EXPECT_EQ(range.rows > 1, list == &plan.strided);
      EXPECT_TRUE(range.pinned || list == &plan.single);
      EXPECT_TRUE(range.rows == 1 || range.device_pitch_bytes <= abilities.max_pitch_bytes);
      for (uint64_t at = 0; at < range.rows * range.size_bytes; ++at) {
        const uint64_t row = at / range.size_bytes;
        std::byte* host = range.host + row * range.host_pitch_bytes + at % range.size_bytes;
        const uint64_t device =
            range.device + row * range.device_pitch_bytes + at % range.size_bytes;
        EXPECT_TRUE(bytes.emplace(host, device).second &&
                    (host - pool) / stretch_bytes == (range.host - pool) / stretch_bytes &&
                    device / allocation_bytes == range.device / allocation_bytes);
      }
    }
  }
  return bytes;
}

TEST(Rows, MoveTheSameBytesAsPlainRangesWhereverMemoryIsCut) {
  std::mt19937 random(7);
  size_t strided = 0;
  for (int round = 0; round < 500 && !HasFailure(); ++round) {
    uint64_t part_bytes = 0;
    const LayoutSpec spec = RandomLayout(random, part_bytes);
    const Layout layout = Must(Layout::Create(spec, 2 * part_bytes, {kRegionBytes, kRegionBytes}));
    std::vector<std::byte> pool(2 * part_bytes + 1);
    const size_t cut = 1 + random() % (2 * part_bytes - 1);
    const std::vector<Bytes> chunk = {absl::MakeSpan(pool).last(cut),
                                      absl::MakeSpan(pool).first(2 * part_bytes - cut)};
    const std::vector<int32_t> blocks = {static_cast<int32_t>(random() % kBlockCount) - 1, 5};
    const Direction direction = round % 2 == 0 ? Direction::kToEngine : Direction::kFromEngine;

    const uint64_t allocation_bytes = random() % 2 == 0 ? 2 * kRegionBytes : 50 + random() % 3000;
    std::vector<uint64_t> ends = {allocation_bytes};
    while (ends.back() < 2 * kRegionBytes) ends.push_back(ends.back() + allocation_bytes);
    const std::vector<DeviceRegion> regions = {{0, ends}, {kRegionBytes, ends}};
    const uint64_t stretch_bytes = 1 + random() % 400;
    const auto stretch_at = [&](const std::byte* host) {
      const uint64_t index = (host - pool.data()) / stretch_bytes;
      return HostStretch{&pool[index * stretch_bytes], stretch_bytes, index % 3 != 2};
    };
    const CopyAbilities abilities{random() % 2 == 0, random() % 4 == 0 ? 100U : 1000U};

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
    const CopyPlan plan = PlanCopies(ResolveRanges(regions, rows, stretch_at), abilities);
    EXPECT_TRUE(BytesOfPlan(plan, abilities, pool.data(), stretch_bytes, allocation_bytes) ==
                expected)
        << "round " << round;
    strided += plan.strided.size();
  }
  EXPECT_GT(strided, 200U);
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
