// What the cache learns from its traffic, seen from outside.

#include "tests/cache/node.h"

namespace kvloft {
namespace {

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

TEST(Misses, AChunkThatHitAfterARestartIsKnownWhenItIsEvicted) {
  Node node(4);
  ASSERT_EQ(Rank(node).Store(Prompt(1, 4)), 4U);
  node.Restart();
  Rank engine(node);
  ASSERT_EQ(engine.Restore(Prompt(1, 4)), 4U);
  ASSERT_EQ(engine.Store(Prompt(2, 4)), 4U);
  EXPECT_EQ(engine.Restore(Prompt(1, 4)), 0U);
  EXPECT_EQ(MissedChunks(node, "evicted"), 4U);
}

TEST(Misses, AHeldTailBehindAHeadThatWasNeverStoredIsNotEvicted) {
  Node node(16);
  Rank engine(node);
  ASSERT_EQ(engine.Store(Prompt(1, 6), 2), 4U);
  EXPECT_EQ(engine.Restore(Prompt(1, 6)), 0U);
  EXPECT_EQ(MissedChunks(node, "never_seen"), 6U);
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

// ARC shows it: a scan flushes what one request has used, and spares what two have.
TEST(Eviction, APrefetchRepeatedLookupsAndStoresInStepsFromTwoRanksAreOneUse) {
  Node node(20, {}, Policy::kArc);
  Rank engine(node);
  Rank first(node, PlainModel(), 0, 2);
  Rank second(node, PlainModel(), 1, 2);
  const std::vector<Key> keys = Prompt(1, 6);
  LookupParams params = engine.LookupOf(keys);
  params.request_id = "r";
  ASSERT_EQ(engine.Store(Prompt(2, 4)), 4U);
  for (uint32_t start = 0; start < keys.size(); start += 2) {
    for (const uint32_t readers : {0, 1}) {
      params.readers = readers;
      const LookupResult hit = Must(node.cache->Lookup(params));
      if (hit.lease) node.cache->Release(*hit.lease);
      ASSERT_EQ(engine.Restore(Prompt(2, 4)), 4U);  // Another request comes between.
    }
    const auto step = absl::MakeConstSpan(keys).first(start + 2);
    Pending slice = first.Start(first.StoreOf(step, start, absl::StrCat(start)));
    ASSERT_EQ(second.Start(second.StoreOf(step, start, absl::StrCat(start))).Count(), 2U);
    ASSERT_EQ(slice.Count(), 2U);
    node.Drain();
  }
  for (int name = 10; name < 20; ++name) ASSERT_EQ(engine.Store(Prompt(name, 4)), 4U);
  EXPECT_EQ(engine.Restore(Prompt(2, 4)), 4U);
  EXPECT_EQ(engine.Lookup(keys).count, 0U);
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
