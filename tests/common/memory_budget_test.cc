#include "common/memory_budget.h"

#include <gtest/gtest.h>

#include <vector>

#include "common/size.h"

namespace kvloft {
namespace {

// Of these 64 MiB, the indexes' share is 34, the buffers' 16, the histories' 8 and the small
// indexes' 4.
class BudgetOf64MiB : public testing::Test {
 protected:
  BudgetOf64MiB() { budget_.SetLimit(64 * kMiB); }

  // Grows a new index for as long as it may, and returns its size.
  uint64_t FillIndex() {
    constexpr uint64_t kStepBytes = 128 * kKiB;
    uint64_t held_bytes = 0;
    for (; budget_.IndexMayGrow(held_bytes, kStepBytes); held_bytes += kStepBytes) {
      claims_.push_back(budget_.GrowIndex(held_bytes, kStepBytes));
    }
    return held_bytes;
  }

  uint64_t FillHistory() {
    MemoryBudget::Claim& claim = claims_.emplace_back();
    uint64_t held_bytes = 0;
    while (budget_.TryGrowHistory(claim, kKiB)) held_bytes += kKiB;
    return held_bytes;
  }

  MemoryBudget budget_;
  std::vector<MemoryBudget::Claim> claims_;
};

TEST_F(BudgetOf64MiB, BuffersBorrowWhatTheIndexesHaveNotTaken) {
  const MemoryBudget::Claim index = budget_.TakeForIndex(24 * kMiB);
  EXPECT_EQ(budget_.largest_buffer_bytes(), 26 * kMiB);
  MemoryBudget::Claim buffer = budget_.TakeForBuffer(26 * kMiB);
  ASSERT_NE(buffer, nullptr);
  EXPECT_EQ(budget_.TakeForBuffer(1), nullptr);
  EXPECT_FALSE(budget_.IndexMayGrow(24 * kMiB, kMiB));
  buffer = nullptr;
  EXPECT_TRUE(budget_.IndexMayGrow(24 * kMiB, kMiB));
}

TEST_F(BudgetOf64MiB, ALargeIndexLeavesMemoryToASmallOne) {
  EXPECT_EQ(FillIndex(), 34 * kMiB);
  EXPECT_EQ(FillIndex(), 2 * kMiB);
}

TEST_F(BudgetOf64MiB, ManyIndexesLeaveTheBuffersTheirQuarter) {
  for (int index = 0; index < 16; ++index) EXPECT_GT(FillIndex(), 0U);
  EXPECT_LT(budget_.index_bytes(), 40 * kMiB);
  EXPECT_NE(budget_.TakeForBuffer(16 * kMiB), nullptr);
}

TEST_F(BudgetOf64MiB, AnAdoptedIndexBeyondItsShareTakesNoOtherShare) {
  const MemoryBudget::Claim adopted = budget_.TakeForIndex(70 * kMiB);
  EXPECT_EQ(budget_.index_excess_bytes(), 36 * kMiB);
  EXPECT_EQ(FillIndex(), 2 * kMiB);
  EXPECT_NE(budget_.TakeForBuffer(16 * kMiB), nullptr);
}

TEST_F(BudgetOf64MiB, EachHistoryLeavesHalfOfTheFreeShareToLaterOnes) {
  EXPECT_EQ(FillHistory(), 4 * kMiB);
  EXPECT_EQ(FillHistory(), 2 * kMiB);
  claims_.clear();
  EXPECT_EQ(FillHistory(), 4 * kMiB);
}

}  // namespace
}  // namespace kvloft
