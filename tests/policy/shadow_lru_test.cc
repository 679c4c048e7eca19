#include "server/policy/shadow_lru.h"

#include <gtest/gtest.h>

#include <limits>
#include <vector>

namespace kvloft {
namespace {

// Fills a tier at that tick, and replaces its newest third. Returns whether the policy is still
// free.
bool MayDepartFromLru(Tick filled_at) {
  std::vector<EvictionNode> chunks(80);
  ShadowLru shadow;
  for (size_t i = 0; i < 60; ++i) shadow.Add(chunks[i], i, filled_at);
  shadow.ForgetWins();
  for (size_t i = 60; i < chunks.size(); ++i) {
    shadow.Add(chunks[i], i, 2);
    shadow.Evict(chunks[i - 20]);
  }
  return shadow.LatestEvictable() == std::numeric_limits<Tick>::max();
}

TEST(ShadowLruTest, ChunksThatARestartRecoveredStandInForThePolicysLead) {
  EXPECT_TRUE(MayDepartFromLru(0));
  EXPECT_FALSE(MayDepartFromLru(1));
}

}  // namespace
}  // namespace kvloft
