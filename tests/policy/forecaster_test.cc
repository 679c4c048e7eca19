#include <gtest/gtest.h>

#include "server/policy/reuse_predictor.h"
#include "tests/policy/workloads.h"

namespace kvloft {
namespace {

TEST(AgeBins, CoverEveryAgeOnce) {
  for (size_t bin = 0; bin < kAgeBins; ++bin) {
    EXPECT_EQ(AgeBin(FirstAgeOf(bin)), bin);
    EXPECT_EQ(AgeBin(FirstAgeOf(bin) + WidthOf(bin) - 1), bin);
  }
  EXPECT_EQ(AgeBin(UINT64_MAX), kAgeBins - 1);
}

TEST(GhostTable, ForgetsOldKeysUnlessItIsAllowedToGrow) {
  const Hashes keys = ChainOf(1, 2 * GhostTable::kLeastKeys - 1);
  const auto remembered = [&](uint64_t allowed, size_t first) {
    GhostTable history;
    history.Allow(allowed);
    for (uint32_t i = 0; i < keys.size(); ++i) history.Set(keys[i], i + 1);
    int count = 0;
    for (uint32_t i = first; i < first + 1000; ++i) count += history.Get(keys[i]) == i + 1;
    return count;
  };
  EXPECT_LT(remembered(0, 0), 50);
  EXPECT_EQ(remembered(0, keys.size() - 1000), 1000);
  EXPECT_GT(remembered(4 * keys.size(), 0), 990);
}

TEST(ReusePredictor, ALookupAndItsStoresAreOneUse) {
  ReusePredictor plain;
  ReusePredictor chunked;
  Access expected;
  Access use;
  for (const Hashes& request : Conversations(640)) {
    expected = plain.Begin(request);
    use = chunked.Begin(request);
    ASSERT_EQ(chunked.Begin(request).request, use.request);
    for (size_t end = 1; end <= request.size(); ++end) {
      ASSERT_EQ(chunked.Continue(absl::MakeSpan(request).first(end)).request, use.request);
    }
    const Access last = chunked.Continue(request);
    ASSERT_EQ(last.own_kind, expected.own_kind);
    ASSERT_EQ(last.shared_end, expected.shared_end);
  }
  EXPECT_EQ(use.forecast->worth, expected.forecast->worth);
}

TEST(ReusePredictor, AStoreThatExtendsItsLookupBelongsToItThoughOthersCameBetween) {
  ReusePredictor predictor;
  const Access first = predictor.Begin(ChainOf(1, 5));
  const Access other = predictor.Begin(ChainOf(2, 5));
  EXPECT_EQ(predictor.Continue(ChainOf(1, 7)).request, first.request);
  EXPECT_EQ(predictor.Continue(ChainOf(1, 9)).request, first.request);
  EXPECT_EQ(predictor.Recall(ChainOf(1, 12)).time, other.time);
  EXPECT_GT(predictor.Continue(ChainOf(3, 5)).request, other.request);
}

TEST(ReusePredictor, APrefixIsSharedWhileOthersBranchOffIt) {
  ReusePredictor predictor;
  const Hashes system = ChainOf(0, 4);
  EXPECT_EQ(predictor.Begin(ChainOf(1, 6, system)).shared_end, 0U);
  predictor.Begin(ChainOf(2, 6, system));
  EXPECT_EQ(predictor.Begin(ChainOf(3, 6, system)).shared_end, 4U);
  EXPECT_EQ(predictor.Begin(ChainOf(1, 7, system)).shared_end, 4U);
  predictor.Begin(ChainOf(1, 8, system));
  EXPECT_EQ(predictor.Begin(ChainOf(1, 9, system)).shared_end, 0U);
}

TEST(ReusePredictor, ATurnThatRewritesTheEndOfTheLastSharesNothingAndAbandonsThatEnd) {
  ReusePredictor predictor;
  Hashes chain = ChainOf(0, 3);
  Access use = predictor.Begin(chain);
  for (uint64_t turn = 1; turn < 6; ++turn) {
    chain.resize(chain.size() - 2);
    chain = ChainOf(turn, 3, chain);
    const uint32_t earlier = use.request;
    use = predictor.Begin(chain);
    EXPECT_EQ(use.shared_end, 0U);
    EXPECT_EQ(use.abandoned_request, earlier);
  }
}

TEST(ReusePredictor, LearnsWhenChunksComeBack) {
  ReusePredictor predictor;
  Access use;
  for (const Hashes& request : Loop(100, 2000)) use = predictor.Begin(request);
  const auto worth = [&](Tick age) { return use.forecast->Worth(use.own_kind, age); };
  EXPECT_NEAR(worth(0), 1.0 / 100, 0.002);
  EXPECT_GT(worth(90), 4 * worth(0));
}

TEST(ReusePredictor, UnlearnsWhatNoLongerHolds) {
  ReusePredictor predictor;
  for (const Hashes& request : Loop(20, 20'000)) predictor.Begin(request);
  Access use;
  for (const Hashes& request : Loop(200, 12'000)) use = predictor.Begin(request);
  EXPECT_NEAR(use.forecast->Worth(kUnknownKind, 16), 1.0 / 184, 0.002);
}

TEST(ReusePredictor, ForgetsTheOldestRequestsWhenThereAreTooMany) {
  constexpr uint64_t kRequests = 300'000;
  ReusePredictor predictor;
  predictor.Cover(kRequests);
  for (uint64_t name = 0; name < kRequests; ++name) predictor.Begin(ChainOf(name, 1));
  const uint32_t unknown = predictor.Recall(ChainOf(kRequests, 1)).request;
  EXPECT_EQ(predictor.Recall(ChainOf(7, 1)).request, unknown);
  const uint32_t age = unknown - predictor.Recall(ChainOf(kRequests - 150'000, 1)).request;
  EXPECT_NEAR(age, 150'000, 10);
}

TEST(ReusePredictor, AKeysFateOutlastsItsNextUse) {
  ReusePredictor predictor;
  const Hashes keys = ChainOf(1, 3);
  predictor.Begin(absl::MakeSpan(keys).first(2));
  predictor.SetFate(absl::MakeSpan(keys).first(1), Fate::kDeclined);
  predictor.Begin(keys);
  EXPECT_EQ(predictor.FateOf(keys[0]), Fate::kDeclined);
  EXPECT_EQ(predictor.FateOf(keys[1]), Fate::kNeverOffered);
}

}  // namespace
}  // namespace kvloft
