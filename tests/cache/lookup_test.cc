// How a lookup searches the tiers, and what others see between its answer and its end.

#include <functional>

#include "tests/cache/node.h"

namespace kvloft {
namespace {

// Runs `then` at the moment of the answer, as a client that is quicker than the daemon would.
void OnAnswer(Node& node, LookupParams params,
              const std::function<void(const LookupResult&)>& then) {
  bool answered = false;
  node.cache->Lookup(std::move(params), [&](absl::StatusOr<LookupResult> result) {
    then(Must(std::move(result)));
    answered = true;
  });
  ASSERT_TRUE(answered);
}

TEST(Lookup, IsCountedForWhoeverHasItsAnswer) {
  Node node(8);
  Rank engine(node);
  OnAnswer(node, engine.LookupOf(Prompt(1, 5)), [&](const LookupResult& /*miss*/) {
    EXPECT_EQ(MissedChunks(node, "never_seen"), 5U);
    EXPECT_EQ(node.Stats().lookup_tokens, 5 * kChunkTokens);
  });
}

TEST(Lookup, MarksItsChainAsUsedBeforeTheNextStoreDoes) {
  Node node(8, {}, Policy::kLru);
  Rank engine(node);
  ASSERT_EQ(engine.Store(Prompt(1, 4)), 4U);
  ASSERT_EQ(engine.Store(Prompt(2, 4)), 4U);
  node.Drain();
  LookupParams prefetch = engine.LookupOf(Prompt(1, 4));
  prefetch.readers = 0;
  OnAnswer(node, prefetch, [&](const LookupResult& /*hit*/) {
    ASSERT_EQ(engine.Store(Prompt(3, 4)), 4U);
    node.Drain();
  });
  ASSERT_EQ(engine.Store(Prompt(4, 4)), 4U);
  EXPECT_EQ(engine.Restore(Prompt(3, 4)), 4U);
  EXPECT_EQ(engine.Restore(Prompt(1, 4)), 0U);
}

TEST(Lookup, KeepsNothingBeyondTheGapThatEndsItsHit) {
  Node node(128);
  Rank engine(node);
  ASSERT_EQ(engine.Store(Prompt(1, 20)), 20U);
  ASSERT_EQ(engine.Store(Prompt(1, 100), 21), 79U);
  node.Drain();
  const LookupResult hit = engine.Lookup(Prompt(1, 100));
  ASSERT_EQ(hit.count, 20U);
  EXPECT_EQ(node.TierAt(0).state.pinned_bytes, 20 * kChunkBytes);
  node.cache->Release(*hit.lease);
}

TEST(Lookup, JoinsALongHitFromThePoolAndTwoTiers) {
  Node node(128, {40, 128});
  ASSERT_EQ(Rank(node).Store(Prompt(1, 100)), 100U);
  node.Drain();
  node.RestartWithEmptyPool();
  Rank engine(node);
  ASSERT_EQ(engine.Restore(Prompt(1, 30), 10), 20U);
  EXPECT_EQ(engine.Restore(Prompt(1, 110)), 100U);
  EXPECT_EQ(node.TierAt(0).hit_tokens, 20 * kChunkTokens);
  EXPECT_EQ(node.TierAt(1).hit_tokens, (20 + 20) * kChunkTokens);
  EXPECT_EQ(node.TierAt(2).hit_tokens, 60 * kChunkTokens);
}

}  // namespace
}  // namespace kvloft
