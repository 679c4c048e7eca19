#include "common/memory_budget.h"

#include <gtest/gtest.h>

#include "common/size.h"

namespace kvloft {
namespace {

TEST(MemoryBudget, BuffersGetWhatTheIndexesHaveNotTaken) {
  MemoryBudget budget;
  budget.SetLimit(64 * kMiB);
  const MemoryBudget::Claim index = budget.TakeForIndex(24 * kMiB);
  EXPECT_EQ(budget.largest_buffer_bytes(), 40 * kMiB);
  MemoryBudget::Claim buffer = budget.TakeForBuffer(40 * kMiB);
  ASSERT_NE(buffer, nullptr);
  EXPECT_EQ(budget.TakeForBuffer(1), nullptr);
  EXPECT_FALSE(budget.IndexMayGrow(24 * kMiB, kMiB));
  buffer = nullptr;
  EXPECT_TRUE(budget.IndexMayGrow(24 * kMiB, kMiB));
}

TEST(MemoryBudget, ALargeIndexLeavesRoomToTheBuffersAndToASmallOne) {
  MemoryBudget budget;
  budget.SetLimit(64 * kMiB);
  const MemoryBudget::Claim large = budget.TakeForIndex(48 * kMiB);
  EXPECT_FALSE(budget.IndexMayGrow(48 * kMiB, 1));
  EXPECT_TRUE(budget.IndexMayGrow(kMiB, kMiB));
  EXPECT_FALSE(budget.IndexMayGrow(2 * kMiB, kMiB));
}

}  // namespace
}  // namespace kvloft
