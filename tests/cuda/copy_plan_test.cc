#include "server/transfer/cuda/copy_plan.h"

#include <gtest/gtest.h>

#include <array>

namespace kvloft {
namespace {

constexpr CopyChoices kNew{.batches = true, .max_pitch_bytes = 1 << 30};
constexpr CopyChoices kOld{.batches = false, .max_pitch_bytes = 1 << 30};

std::array<std::byte, 8 << 20> host;

// Dense on the host, and `pitch_bytes` apart on the device.
std::vector<DmaRange> Rows(size_t count, int64_t pitch_bytes, uint64_t size_bytes = 1024) {
  std::vector<DmaRange> ranges(count);
  for (size_t i = 0; i < count; ++i) {
    ranges[i] = {.stretch = host.data(),
                 .pinned = true,
                 .device = (uint64_t{1} << 40) + i * pitch_bytes,
                 .host = &host.at(i * size_bytes),
                 .size_bytes = size_bytes};
  }
  return ranges;
}

CopyPlan PlanOf(const std::vector<DmaRange>& ranges, const CopyChoices& choices) {
  CopyPlan plan;
  AddToPlan(ranges, choices, plan);
  return plan;
}

// How many copies are batched, single and strided.
using Calls = std::array<size_t, 3>;
Calls CallsFor(const std::vector<DmaRange>& ranges, const CopyChoices& choices) {
  const CopyPlan plan = PlanOf(ranges, choices);
  return {plan.batched.size(), plan.single.size(), plan.strided.size() + plan.two_d.size()};
}

TEST(CopyPlan, EvenlySpacedRangesBecomeOneStridedCopy) {
  const std::vector<DmaRange> ranges = Rows(32, 4096);
  const CopyPlan plan = PlanOf(ranges, kNew);
  ASSERT_EQ(CallsFor(ranges, kNew), (Calls{0, 0, 1}));
  EXPECT_EQ(plan.strided[0].device, ranges[0].device);
  EXPECT_EQ(plan.strided[0].rows, 32);
  EXPECT_EQ(plan.strided[0].device_pitch_bytes, 4096);
  EXPECT_EQ(plan.strided[0].host_pitch_bytes, 1024);
}

TEST(CopyPlan, SmallRowsAreStridedFromTwoOn) {
  EXPECT_EQ(CallsFor(Rows(2, 1 << 20, (64 << 10) - 1), kNew), (Calls{0, 0, 1}));
}

TEST(CopyPlan, RowsOfTwoSizesThatAlternateBecomeOneStridedCopyEach) {
  std::vector<DmaRange> ranges = Rows(122, 1 << 20, 41984);
  for (size_t i = 0; i < ranges.size(); i += 2) ranges[i].size_bytes = 8448;
  EXPECT_EQ(CallsFor(ranges, kNew), (Calls{0, 0, 2}));
}

TEST(CopyPlan, WhereLayersLieTooFarApartTheBlocksOfEachLayerAreItsRows) {
  constexpr size_t kLayers = 8;
  for (const auto& [blocks, copies] : {std::pair(std::array{0, 1, 2, 3}, kLayers),
                                       std::pair(std::array{2, 0, 1, 7}, 2 * kLayers)}) {
    std::vector<DmaRange> ranges = Rows(blocks.size() * kLayers, 0);
    for (size_t i = 0; i < ranges.size(); ++i) {
      ranges[i].device += (i % kLayers << 31) + blocks.at(i / kLayers) * 1024;
    }
    EXPECT_EQ(CallsFor(ranges, kNew), (Calls{0, 0, copies}));
  }
}

TEST(CopyPlan, AFewMediumOrAnyLargeRowsStayInTheBatchIfThereIsOne) {
  for (const auto& ranges : {Rows(4, 1 << 20, 64 << 10), Rows(32, 1 << 20, 256 << 10)}) {
    EXPECT_EQ(CallsFor(ranges, kNew), (Calls{ranges.size(), 0, 0}));
    EXPECT_EQ(CallsFor(ranges, kOld), (Calls{0, 0, 1}));
  }
}

TEST(CopyPlan, PitchesThatTheDriverRefusesAreNotUsed) {
  for (const int64_t pitch_bytes : {-4096, 0, 512, (1 << 30) + 1}) {
    EXPECT_EQ(CallsFor(Rows(4, pitch_bytes), kOld), (Calls{0, 4, 0})) << pitch_bytes;
  }
}

TEST(CopyPlan, AStridedCopyEndsWhereAnythingAboutTheRowsChanges) {
  using Change = void (*)(DmaRange&);
  for (const Change change : std::initializer_list<Change>{
           [](DmaRange& row) { ++row.allocation; }, [](DmaRange& row) { ++row.stretch; },
           [](DmaRange& row) { --row.size_bytes; }, [](DmaRange& row) { ++row.device; },
           [](DmaRange& row) { ++row.host; }}) {
    std::vector<DmaRange> ranges = Rows(4, 4096);
    change(ranges.back());
    EXPECT_EQ(CallsFor(ranges, kOld), (Calls{0, 1, 1}));
  }
}

TEST(CopyPlan, RowsOfOneAllocationAreFoundBetweenThoseOfAnother) {
  std::vector<DmaRange> ranges = Rows(8, 4096);
  for (size_t i = 0; i < ranges.size(); ++i) ranges[i].allocation = i % 2;
  EXPECT_EQ(CallsFor(ranges, kOld), (Calls{0, 0, 2}));
}

TEST(CopyPlan, PageableRangesAreCopiedOneByOne) {
  std::vector<DmaRange> ranges = Rows(32, 4096);
  for (DmaRange& range : ranges) range.pinned = false;
  EXPECT_EQ(CallsFor(ranges, kNew), (Calls{0, 32, 0}));
}

}  // namespace
}  // namespace kvloft
