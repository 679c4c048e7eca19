#include "server/arena/arena.h"

#include <set>

#include "server/policy/reuse_predictor.h"
#include "tests/support/chunks.h"
#include "tests/support/purges.h"
#include "tests/support/testing.h"

namespace kvloft {
namespace {

using testing::ElementsAre;

TEST(FreeSpace, TakesTheBestFitOrElseTheLargestHolesFirst) {
  FreeSpace space(20);
  ASSERT_TRUE(space.Take({5, 1}) && space.Take({8, 2}));
  EXPECT_FALSE(space.Take({4, 2}));
  EXPECT_THAT(space.Allocate(2), ElementsAre(PageRange{6, 2}));
  EXPECT_THAT(space.Allocate(12), ElementsAre(PageRange{10, 10}, PageRange{0, 2}));
  for (const PageRange range : {PageRange{0, 2}, {10, 10}, {5, 1}, {8, 2}, {6, 2}})
    space.Free(range);
  EXPECT_THAT(space.Holes(), ElementsAre(PageRange{0, 20}));
}

TEST(Checksum, IgnoresHowTheBytesAreSplitButNotWhoseTheyAre) {
  const ChunkInfo chunk = TestChunk(1, 3 * kPageBytes - 7);
  std::vector<std::byte> bytes = Noise(1, 3 * kPageBytes);
  const Bytes all = absl::MakeSpan(bytes);
  const uint64_t checksum = Checksum(chunk, {all});
  bytes.back() ^= std::byte{1};  // Padding.
  EXPECT_EQ(Checksum(chunk, {all.first(kPageBytes), all.subspan(kPageBytes)}), checksum);
  EXPECT_NE(Checksum(TestChunk(2, chunk.size_bytes), {all}), checksum);
}

class ArenaTest : public testing::Test {
 protected:
  bool Add(int number, Segment standing = Segment::kProtected) {
    const Pin pin = arena_.Allocate(TestChunk(number), {.segment = standing});
    if (pin) pin.Seal(0);
    return pin && arena_.Publish(pin);
  }
  std::vector<int> Held() const {
    std::vector<int> held;
    for (int number = 0; number < 100; ++number) {
      if (arena_.Contains(TestChunk(number).id)) held.push_back(number);
    }
    return held;
  }

  std::vector<uint32_t> retired_;
  Arena arena_{4, {}, [this](uint32_t slot) { retired_.push_back(slot); }};
};

TEST_F(ArenaTest, EvictsATouchedChainTailFirstAndRetiresItsRecords) {
  for (const int number : {0, 1, 2, 3}) ASSERT_TRUE(Add(number));
  arena_.Touch({TestChunk(0).id, TestChunk(1).id, TestChunk(2).id, TestChunk(3).id}, {});
  ASSERT_TRUE(Add(4) && Add(5));
  EXPECT_THAT(Held(), ElementsAre(0, 1, 4, 5));
  EXPECT_THAT(retired_, ElementsAre(3, 2));
}

TEST_F(ArenaTest, EvictsNothingForAChunkThatPinsLeaveNoRoomFor) {
  for (const int number : {0, 1, 2, 3}) ASSERT_TRUE(Add(number));
  const Pin pin = arena_.Find(TestChunk(0).id);
  EXPECT_FALSE(arena_.Allocate(TestChunk(9, 4 * kPageBytes)));
  EXPECT_THAT(Held(), ElementsAre(0, 1, 2, 3));
  EXPECT_TRUE(arena_.Allocate(TestChunk(9, 3 * kPageBytes)));
  EXPECT_THAT(Held(), ElementsAre(0));
}

// Its pages may hold another chunk's bytes, which the purge may cover.
TEST_F(ArenaTest, APurgeWaitsForADamagedChunkThatIsStillPinned) {
  ASSERT_TRUE(Add(0));
  Pin pin = arena_.Find(TestChunk(0).id);
  pin.Distrust();
  arena_.Erase(pin);
  arena_.MarkForErase(true);
  EXPECT_TRUE(arena_.pending_erase().under_pins);
  pin = {};
  EXPECT_TRUE(arena_.pending_erase().in_free_space);
}

TEST_F(ArenaTest, KeepsAnErasedChunksSpaceUntilItsLastPinIsGone) {
  ASSERT_TRUE(Add(0));
  Pin pin = arena_.Find(TestChunk(0).id);
  arena_.Erase(pin);
  EXPECT_THAT(Held(), ElementsAre());
  EXPECT_EQ(arena_.Usage().used_bytes, kPageBytes);
  pin = {};
  EXPECT_EQ(arena_.Usage().used_bytes, 0U);
}

TEST_F(ArenaTest, KeepsAllOfABatchButWhatIsAbsentOrPurged) {
  for (const int number : {0, 1, 2}) {
    ChunkInfo chunk = TestChunk(number);
    chunk.origin = {.tenant = 1, .name = number == 1 ? NameTag{7} : NameTag{5}};
    ASSERT_TRUE(arena_.Publish(arena_.Allocate(chunk)));
  }
  const auto purges = std::make_shared<PurgeLedger>();
  AddPurge(*purges, {.tenant = 1, .name = 7}, 1);
  arena_.SetRules({.purges = purges});
  std::vector<ChunkId> ids;
  for (const int number : {0, 1, 1, 9, 2, 0}) ids.push_back(TestChunk(number).id);
  const std::vector<Pin> pins = arena_.TryPinAll(ids);
  std::vector<bool> kept;
  kept.reserve(pins.size());
  for (const Pin& pin : pins) kept.push_back(static_cast<bool>(pin));
  EXPECT_THAT(kept, ElementsAre(true, false, false, false, true, true));
  EXPECT_EQ(arena_.Usage().pinned_bytes, 2 * kPageBytes);
  EXPECT_EQ(arena_.Usage().purged_chunks, 1U);
}

TEST_F(ArenaTest, ChunksOnProbationDisplaceAtMostHalfOfTheOthers) {
  for (const int number : {0, 1, 2, 3}) ASSERT_TRUE(Add(number));
  for (int number = 10; number < 20; ++number) ASSERT_TRUE(Add(number, Segment::kProbation));
  EXPECT_THAT(Held(), ElementsAre(2, 3, 18, 19));
}

TEST(Arena, TheFirstChunkOfASecondSizeEvictsLittleAndTheSlackComesByAndBy) {
  Arena arena(10'000, {}, [](uint32_t /*slot*/) {});
  int number = 0;
  const auto add = [&](uint32_t pages) {
    ASSERT_TRUE(arena.Publish(arena.Allocate(TestChunk(number++, pages * kPageBytes))));
  };
  while (number < 10'000) add(1);
  add(2);
  EXPECT_EQ(arena.Usage().evicted_chunks, 4U);
  while (number < 11'000) add(2);
  EXPECT_EQ(arena.Usage().used_bytes, 9'500 * kPageBytes);
}

TEST(Arena, MixedSizesNeverShareAPageAndStayWellFilled) {
  constexpr uint64_t kPages = 4000;
  Arena arena(kPages, {}, [](uint32_t /*slot*/) {});
  std::mt19937 random(7);
  constexpr std::array<uint32_t, 3> kSizes = {3, 13, 200};
  constexpr int kChunks = 5000;
  for (int number = 0; number < kChunks; ++number) {
    const Pin pin = arena.Allocate(TestChunk(number, kSizes[random() % 3] * kPageBytes));
    ASSERT_TRUE(pin && arena.Publish(pin));
    arena.Touch({TestChunk(number - static_cast<int>(random() % 50)).id}, {});
  }
  std::set<uint64_t> pages;
  size_t extents = 0;
  for (int number = 0; number < kChunks; ++number) {
    const Pin pin = arena.Find(TestChunk(number).id);
    if (!pin) continue;
    for (const Extent& extent : pin.placement().extents) {
      ++extents;
      for (uint64_t page = extent.first_page; page < extent.first_page + extent.pages; ++page) {
        ASSERT_TRUE(page < kPages && pages.insert(page).second);
      }
    }
  }
  EXPECT_EQ(pages.size() * kPageBytes, arena.Usage().used_bytes);
  EXPECT_GE(pages.size(), kPages * 9 / 10);
  EXPECT_LT(extents, 3 * arena.Usage().chunks);
}

class EveryPolicy : public testing::TestWithParam<const char*> {};
INSTANTIATE_TEST_SUITE_P(Arena, EveryPolicy, testing::ValuesIn(kPolicyNames));

TEST_P(EveryPolicy, AFullTierOfLargeAndSmallChunksHoldsNineTenthsOfItsSize) {
  constexpr uint64_t kSizeBytes = 4096 * kMiB;
  constexpr std::array<uint32_t, 3> kChunkBytes = {kMiB, 5 * kMiB, 80 * kMiB};
  Arena arena(kSizeBytes / kPageBytes, {}, [](uint32_t /*slot*/) {}, *PolicyNamed(GetParam()));
  ReusePredictor predictor;
  std::mt19937 random(3);
  std::vector<uint32_t> lengths(90);
  uint64_t least_bytes = kSizeBytes;
  for (int request = 0; request < 2000; ++request) {
    const int talk = static_cast<int>(random() % lengths.size());
    lengths[talk] = lengths[talk] % 12 + 1;
    std::vector<ChunkInfo> chunks;
    std::vector<ChunkId> ids;
    std::vector<uint64_t> hashes;
    for (uint32_t at = 0; at < lengths[talk]; ++at) {
      chunks.push_back(TestChunk(100 * talk + static_cast<int>(at), kChunkBytes[talk % 3], at));
      ids.push_back(chunks.back().id);
      hashes.push_back(StableHash(ids.back()));
    }
    const Access use = predictor.Begin(hashes);
    arena.Touch(ids, use);
    std::vector<Pin> pins;
    for (const ChunkInfo& chunk : chunks) {
      if (pins.emplace_back(arena.Find(chunk.id))) continue;
      pins.back() = arena.Allocate(chunk);
      ASSERT_TRUE(pins.back() && arena.Publish(pins.back()));
    }
    arena.Touch(ids, use);
    const ArenaUsage usage = arena.Usage();
    if (usage.evicted_chunks > 0) least_bytes = std::min(least_bytes, usage.used_bytes);
  }
  EXPECT_GT(arena.Usage().evicted_chunks, 1000U);
  EXPECT_GE(least_bytes, kSizeBytes / 10 * 9);
}

}  // namespace
}  // namespace kvloft
