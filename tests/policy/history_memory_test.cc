// What the policies remember stays within the process's MemoryBudget.
#include <gtest/gtest.h>
#include <malloc.h>

#include "common/memory_budget.h"
#include "common/size.h"
#include "server/policy/eviction_order.h"
#include "server/policy/ghost_table.h"
#include "server/policy/reuse_predictor.h"
#include "tests/policy/workloads.h"

namespace kvloft {
namespace {

// One history may have 256 KiB of this budget.
class UnderASmallBudget : public testing::Test {
 protected:
  UnderASmallBudget() { MemoryBudget::OfProcess().SetLimit(4 * kMiB); }
  ~UnderASmallBudget() override { MemoryBudget::OfProcess().SetLimit(UINT64_MAX); }

  static int64_t HeapBytes() {
    const struct mallinfo2 heap = mallinfo2();
    return static_cast<int64_t>(heap.uordblks + heap.hblkhd);
  }
  int64_t GrowthBytes() const { return HeapBytes() - initial_bytes_; }

  static constexpr int64_t kMaxGrowthBytes = 3 * kMiB / 2;
  const int64_t initial_bytes_ = HeapBytes();
};

TEST_F(UnderASmallBudget, AGhostTableHoldsOnlyTheLatestKeys) {
  GhostTable table;
  for (uint64_t name = 0; name < 300; ++name) {
    for (const uint64_t key : ChainOf(name, 1000)) table.Set(key, 1);
  }
  EXPECT_LT(GrowthBytes(), kMaxGrowthBytes);
  for (const uint64_t key : ChainOf(299, 1000)) EXPECT_EQ(table.Get(key), 1U);
}

TEST_F(UnderASmallBudget, APredictorFollowsOnlyTheLatestRequests) {
  constexpr uint64_t kRequests = 50'000;
  ReusePredictor predictor;
  for (uint64_t name = 0; name < kRequests; ++name) predictor.Begin(ChainOf(name, 1));
  EXPECT_LT(GrowthBytes(), kMaxGrowthBytes);
  const uint32_t latest = predictor.Recall(ChainOf(kRequests - 1, 1)).request;
  EXPECT_EQ(predictor.Recall(ChainOf(kRequests - 101, 1)).request, latest - 100);
}

// A tier whose index is full evicts although it has free space, so its capacity does not bound
// ARC's ghost lists.
TEST_F(UnderASmallBudget, ArcRemembersOnlyTheLatestEvictions) {
  const std::unique_ptr<EvictionOrder> order = EvictionOrder::Create(Policy::kArc, 1 << 30);
  for (uint64_t name = 0; name < 200; ++name) {
    for (const uint64_t key : ChainOf(name, 1000)) {
      EvictionNode chunk;
      order->Add(chunk, key);
      order->Evict(chunk, key);
    }
  }
  EXPECT_LT(GrowthBytes(), kMaxGrowthBytes);
}

}  // namespace
}  // namespace kvloft
