// What the cache learns from its traffic, seen from outside.

#include "tests/cache/node.h"

namespace kvloft {
namespace {

uint64_t MissedChunks(const Node& node, const std::string& reason) {
  return node.Stats().missed_tokens.at(reason) / kChunkTokens;
}

TEST(Misses, AnAbsentChunkIsCountedByWhatBecameOfItsStore) {
  Node node(4);
  Rank engine(node);
  EXPECT_EQ(engine.Restore(Prompt(1, 7)), 0U);
  EXPECT_EQ(engine.Restore(Prompt(1, 7)), 0U);
  EXPECT_EQ(MissedChunks(node, "never_seen"), 14U);

  ASSERT_EQ(engine.Store(Prompt(1, 7)), 4U);
  ASSERT_EQ(engine.Store(Prompt(2, 1)), 1U);
  EXPECT_EQ(engine.Restore(Prompt(1, 9)), 3U);
  EXPECT_EQ(MissedChunks(node, "evicted"), 1U);
  EXPECT_EQ(MissedChunks(node, "declined"), 3U);
  EXPECT_EQ(MissedChunks(node, "never_seen"), 14U + 2);

  engine.copies->failing = true;
  ASSERT_EQ(engine.Store(Prompt(3, 2)), 0U);
  EXPECT_EQ(engine.Restore(Prompt(3, 2)), 0U);
  EXPECT_EQ(MissedChunks(node, "failed"), 2U);
}

// Conversations that take turns in a circle, and together outgrow 100 chunks.
std::vector<std::vector<Key>> Turns() {
  std::vector<std::vector<Key>> turns;
  turns.reserve(600);
  for (int turn = 0; turn < 600; ++turn) {
    const int age = turn / 20 + turn % 20;
    turns.push_back(Prompt(turn % 20 + 20 * (age / 10), 3 + age % 10));
  }
  return turns;
}

uint64_t PlainHits(Node& node, const NamespaceSpec& model = PlainModel()) {
  Rank engine(node, model);
  uint64_t hits = 0;
  for (const std::vector<Key>& keys : Turns()) {
    const uint32_t hit = engine.Restore(keys);
    engine.Store(keys, hit);
    node.Drain();
    hits += hit;
  }
  return hits;
}

class EveryPolicy : public testing::TestWithParam<const char*> {};
INSTANTIATE_TEST_SUITE_P(Eviction, EveryPolicy, testing::ValuesIn(kPolicyNames));

TEST_P(EveryPolicy, PrefetchesRepeatedLookupsAndStoresInStepsFromTwoRanksAreOneUse) {
  Node plain(100, {}, *PolicyNamed(GetParam()));
  Node node(100, {}, *PolicyNamed(GetParam()));
  Rank scheduler(node);
  Rank first(node, PlainModel(), 0, 2);
  Rank second(node, PlainModel(), 1, 2);
  uint64_t hits = 0;
  int number = 0;
  LookupParams earlier;
  for (const std::vector<Key>& keys : Turns()) {
    LookupParams params = scheduler.LookupOf(keys);
    params.readers = 0;
    ASSERT_OK(node.cache->Lookup(params));
    params.readers = 1;
    params.request_id = absl::StrCat(++number);
    LookupResult hit = Must(node.cache->Lookup(params));
    if (hit.lease) node.cache->Release(*hit.lease);
    hits += hit.count;
    if (number > 1) {
      // The request before is still waiting, and is asked about again.
      const LookupResult again = Must(node.cache->Lookup(earlier));
      if (again.lease) node.cache->Release(*again.lease);
    }
    earlier = params;
    for (uint32_t start = hit.count; start < keys.size(); start += 2) {
      const auto step = absl::MakeConstSpan(keys).subspan(0, start + 2);
      const std::string id = absl::StrCat(number, "/", start);
      Pending a = first.Start(first.StoreOf(step, start, id));
      ASSERT_EQ(second.Start(second.StoreOf(step, start, id)).Count(), a.Count());
    }
    node.Drain();
  }
  const auto expected = static_cast<double>(PlainHits(plain));
  EXPECT_NEAR(hits, expected, 0.03 * expected + 20);
}

TEST(Eviction, AdaptiveBeatsLruInThePoolOnDiskAndWithSeveralGroups) {
  const NamespaceSpec hybrid{
      .name = "h", .chunk_tokens = 4, .groups = {{kChunkBytes / 2}, {kChunkBytes / 2, 1}}};
  for (const auto& [model, with_disk] :
       {std::pair(PlainModel(), false), {PlainModel(), true}, {hybrid, false}}) {
    const auto hits = [&, model = model, with_disk = with_disk](Policy policy) {
      Node node(with_disk ? 26 : 100, std::vector<uint64_t>(with_disk ? 1 : 0, 100), policy);
      return PlainHits(node, model);
    };
    EXPECT_GT(hits(Policy::kAdaptive), hits(Policy::kLru) + 1000) << model.name << with_disk;
  }
}

TEST(Curve, EachTierHasItsOwnAndCountsOnlyWhatTheEngineLacks) {
  Node node(10, {40}, Policy::kLru);
  Rank engine(node);
  for (const int name : {1, 2, 3}) {
    ASSERT_EQ(engine.Store(Prompt(name, 6)), 6U);
    node.Drain();
  }
  EXPECT_EQ(engine.Restore(Prompt(1, 10), 2), 4U);
  const auto rates = [&](size_t level) {
    std::vector<double> rates;
    for (const CurvePoint& point : node.TierAt(level).curve) rates.push_back(point.hit_rate);
    return rates;
  };
  EXPECT_THAT(rates(0), testing::ElementsAre(0, 0, 0.5, 0.5, 0.5));
  EXPECT_THAT(rates(1), testing::Each(0.5));
  EXPECT_EQ(node.TierAt(1).curve.back().capacity, 8 * 40 * kChunkBytes);
}

}  // namespace
}  // namespace kvloft
