#include "tests/cache/node.h"

namespace kvloft {
namespace {

// A rank whose engine has a prefix cache of its own.
class CachingEngine : public Rank {
 public:
  explicit CachingEngine(Node& node, NamespaceSpec model = PlainModel())
      : Rank(node, std::move(model)), node_(node) {
    Reset();
  }

  void Reset() {
    id_ = absl::HashOf(Key::Random()) | 1;
    Worth({});
  }

  std::vector<float> Worth(std::vector<Key> keys) {
    return Must(node_.cache->ReportEngineCache(
        {attachment, namespace_id, id_, 8 * kChunkBytes, std::move(keys)}));
  }

  StoreParams HoldOf(absl::Span<const Key> keys) {
    Compute(keys);
    StoreParams params = StoreOf(keys);
    params.engine_cache = id_;
    return params;
  }
  TransferResult Hold(absl::Span<const Key> keys) { return Must(Start(HoldOf(keys)).Wait()); }

  // Offers the chunks from `start` on. `held` is the result of their store.
  absl::StatusOr<TransferResult> Offer(absl::Span<const Key> keys, const TransferResult& held,
                                       uint32_t start = 0) {
    Compute(keys, start);
    StoreParams params = StoreOf(keys, start);
    params.origins = {held.origins.begin() + start, held.origins.end()};
    return Start(std::move(params)).Wait();
  }

 private:
  Node& node_;
  uint64_t id_ = 0;
};

// How many of the keys' chunks the pool has, in all groups. It counts as no use.
size_t InPool(Node& node, const Rank& rank, absl::Span<const Key> keys) {
  size_t count = 0;
  for (const ChunkEvent& event : Must(node.cache->Locate(rank.namespace_id, keys))) {
    count += event.in_memory ? event.keys.size() : 0;
  }
  return count;
}

// Stores a prompt as a client without a cache does, once no earlier call pins anything.
void StoreWhenQuiet(Node& node, absl::Span<const Key> keys) {
  ASSERT_TRUE(Eventually([&] { return node.Quiet(); }));
  ASSERT_EQ(Rank(node).Store(keys), keys.size());
  ASSERT_TRUE(Eventually([&] { return node.Quiet(); }));
}

class EngineCacheByPolicy : public testing::TestWithParam<Policy> {};

TEST_P(EngineCacheByPolicy, HeldChunksGoBeforeOlderOnesAndComeBackWithTheirOffer) {
  Node node(8, {}, GetParam());
  CachingEngine engine(node);
  StoreWhenQuiet(node, Prompt(1, 4));
  const TransferResult held = engine.Hold(Prompt(2, 4));
  ASSERT_EQ(held.count, 4U);
  StoreWhenQuiet(node, Prompt(3, 3));
  EXPECT_EQ(InPool(node, engine, Prompt(1, 4)), 4U);
  EXPECT_EQ(InPool(node, engine, Prompt(2, 1)), 1U) << "the head goes last";
  EXPECT_EQ(InPool(node, engine, Prompt(2, 4)), 1U);

  EXPECT_EQ(Must(engine.Offer(Prompt(2, 4), held)).count, 4U);
  EXPECT_EQ(node.TierAt(0).offered_bytes, 3 * kChunkBytes);
  EXPECT_EQ(engine.Restore(Prompt(2, 4)), 4U);
}

TEST_P(EngineCacheByPolicy, AnEngineThatOffersAllLeavesItsNewestPromptInEitherOrder) {
  for (const std::array order : {std::array{1, 2}, std::array{2, 1}}) {
    Node node(2, {}, GetParam());
    CachingEngine engine(node);
    StoreWhenQuiet(node, Prompt(0, 2));
    const std::array held = {engine.Hold(Prompt(1, 2)), engine.Hold(Prompt(2, 2))};
    for (const int prompt : order) {
      ASSERT_OK(engine.Offer(Prompt(prompt, 2), held[prompt - 1]));
      ASSERT_TRUE(Eventually([&] { return node.Quiet(); }));
    }
    EXPECT_EQ(InPool(node, engine, Prompt(2, 2)), 2U);
  }
}

TEST_P(EngineCacheByPolicy, NoChunkIsEvictedWhileAHealthyTierWaitsToWriteIt) {
  Node node(32, {256}, GetParam());
  Rank engine(node);
  // Prompts that come back make every policy but LRU prefer them to new ones.
  for (int turn = 0; turn < 200; ++turn) {
    engine.Restore(Prompt(turn % 6, 4));
    engine.Store(Prompt(turn % 6, 4));
    engine.Restore(Prompt(1000 + turn, 4));
  }
  node.Drain();
  node.gates[0].writes.Close();
  for (int prompt = 100; prompt < 106; ++prompt) {
    engine.Restore(Prompt(prompt, 4));
    ASSERT_EQ(engine.Store(Prompt(prompt, 4)), 4U);
    // The pool's hits keep the old prompts warm, so that even LRU would evict the backlog.
    for (int old = 0; old < 6; ++old) {
      StoreParams touch = engine.StoreOf(Prompt(old, 4), 4);
      ASSERT_TRUE(engine.Start(std::move(touch)).Wait().ok());
    }
  }
  node.gates[0].writes.Open();
  node.Drain();
  EXPECT_EQ(node.TierAt(1).dropped_chunks.at("backlog"), 0U);
  EXPECT_EQ(node.TierAt(1).state.chunks, 48U);
}

INSTANTIATE_TEST_SUITE_P(Policies, EngineCacheByPolicy,
                         testing::Values(Policy::kAdaptive, Policy::kLru, Policy::kArc),
                         [](const auto& info) { return NameOf(info.param); });

TEST(EngineCache, AFullPoolTakesNoCopyAndCountsNoDrop) {
  Node node(4);
  CachingEngine engine(node);
  StoreWhenQuiet(node, Prompt(1, 4));
  const TransferResult held = engine.Hold(Prompt(2, 2));
  EXPECT_EQ(held.count, 0U);
  EXPECT_EQ(held.reason, "on_engine");
  EXPECT_EQ(held.origins.size(), 2U);
  EXPECT_EQ(InPool(node, engine, Prompt(1, 4)), 4U);
  for (const auto& [reason, count] : node.TierAt(0).dropped_chunks) EXPECT_EQ(count, 0U) << reason;

  StoreParams kept = engine.HoldOf(Prompt(3, 2));
  kept.keep = absl::Seconds(1);
  EXPECT_EQ(engine.Start(std::move(kept)).Count(), 2U);
}

TEST(EngineCache, ALaterTurnDoesNotCopyAgainWhatThePoolHasGivenUp) {
  Node node(4);
  CachingEngine engine(node);
  for (const int conversation : {1, 2}) {
    ASSERT_EQ(engine.Hold(Prompt(conversation, 4)).count, 4U);
    ASSERT_TRUE(Eventually([&] { return node.Quiet(); }));
  }
  EXPECT_EQ(engine.Hold(Prompt(1, 4)).reason, "on_engine");
  EXPECT_EQ(node.TierAt(0).written_bytes, 8 * kChunkBytes);
}

TEST(EngineCache, HeldChunksPassThroughAFullPoolToATierAndGoOnceItHasThem) {
  Node node(8, {64});
  CachingEngine engine(node);
  StoreWhenQuiet(node, Prompt(1, 8));
  node.gates[0].writes.Close();
  ASSERT_EQ(engine.Hold(Prompt(2, 3)).count, 3U);
  ASSERT_TRUE(Eventually([&] { return node.TierAt(1).backlog_bytes == 3 * kChunkBytes; }));
  ASSERT_EQ(Rank(node).Store(Prompt(3, 1)), 1U);
  EXPECT_EQ(InPool(node, engine, Prompt(2, 3)), 3U);
  node.gates[0].writes.Open();
  StoreWhenQuiet(node, Prompt(4, 3));
  EXPECT_EQ(InPool(node, engine, Prompt(2, 3)), 0U);
  EXPECT_EQ(engine.Restore(Prompt(2, 3)), 3U);
}

TEST(EngineCache, AResetOrADetachEndsOnlyThatEnginesHolds) {
  for (const bool detaches : {false, true}) {
    Node node(6, {}, Policy::kLru);
    CachingEngine gone(node);
    CachingEngine staying(node);
    StoreWhenQuiet(node, Prompt(1, 2));
    gone.Hold(Prompt(2, 2));
    staying.Hold(Prompt(3, 2));
    detaches ? node.cache->Detach(gone.attachment) : gone.Reset();
    StoreWhenQuiet(node, Prompt(4, 4));
    EXPECT_EQ(InPool(node, staying, Prompt(2, 2)), 2U);
    EXPECT_EQ(InPool(node, staying, Prompt(1, 2)) + InPool(node, staying, Prompt(3, 2)), 0U);
  }
}

TEST(EngineCache, OnlyTheGroupsThatAStoreHasBlocksForAreHeld) {
  Node node(6, {}, Policy::kLru);
  NamespaceSpec hybrid = PlainModel("hybrid");
  hybrid.groups.push_back({kChunkBytes, 1});
  CachingEngine engine(node, hybrid);
  StoreWhenQuiet(node, Prompt(1, 2));
  ASSERT_EQ(engine.Store(Prompt(2, 2)), 2U);
  StoreParams attention = engine.HoldOf(Prompt(2, 2));
  std::ranges::fill(attention.transfer.blocks[1], -1);
  ASSERT_EQ(engine.Start(std::move(attention)).Count(), 2U);
  StoreWhenQuiet(node, Prompt(3, 2));
  const auto left = Must(node.cache->Locate(engine.namespace_id, Prompt(2, 2)));
  ASSERT_EQ(left.size(), 1U);
  EXPECT_EQ(left[0].name.value_or(GroupName{}).group, 1U);
  EXPECT_EQ(left[0].keys.size(), 2U);
}

// Gives the namespace so many hits that a few misses do not end its exclusion.
void HitOften(CachingEngine& engine) {
  for (int request = 0; request < 8; ++request) engine.Lookup(Prompt(99, 100), 100);
}

TEST(EngineCache, APrefixThatAnotherEngineLoadsOrStoresStays) {
  for (const std::string use : {"load", "hold", "store"}) {
    Node node(4, {}, Policy::kLru);
    CachingEngine first(node);
    CachingEngine second(node);
    HitOften(first);
    StoreWhenQuiet(node, Prompt(1, 2));
    first.Hold(Prompt(2, 2));
    if (use == "load") second.Restore(Prompt(2, 2));
    if (use == "hold") second.Hold(Prompt(2, 2));
    if (use == "store") second.Store(Prompt(2, 2));
    first.Hold(Prompt(2, 2));
    StoreWhenQuiet(node, Prompt(3, 2));
    EXPECT_EQ(InPool(node, first, Prompt(2, 2)), 2U);
  }
}

TEST(EngineCache, APrefixThatAnotherEngineHasMissedIsTakenAndStays) {
  Node node(4, {}, Policy::kLru);
  CachingEngine first(node);
  CachingEngine second(node);
  HitOften(first);
  StoreWhenQuiet(node, Prompt(1, 4));
  ASSERT_EQ(first.Hold(Prompt(2, 2)).count, 0U);
  ASSERT_EQ(second.Restore(Prompt(2, 2)), 0U);
  EXPECT_EQ(MissedChunks(node, "on_engine"), 2U);
  EXPECT_EQ(second.Hold(Prompt(2, 2)).count, 2U);
  StoreWhenQuiet(node, Prompt(3, 2));
  EXPECT_EQ(InPool(node, first, Prompt(2, 2)), 2U);
}

TEST(EngineCache, ThePoolKeepsCopiesWhileRequestsMissTheirHolderAndStopsOnceTheyReachIt) {
  for (const bool by_peer : {false, true}) {
    Node node(4);
    CachingEngine first(node);
    CachingEngine second(node);
    StoreWhenQuiet(node, Prompt(1, 4));
    ASSERT_EQ(first.Hold(Prompt(2, 2)).count, 0U);
    if (by_peer) {
      const SpaceId space = Must(node.cache->Locate(first.namespace_id, Prompt(1, 1))).at(0).space;
      ASSERT_FALSE(node.cache->FindForPeer({space, Prompt(2, 1)[0]}).has_value());
    } else {
      ASSERT_EQ(second.Restore(Prompt(2, 2)), 0U);
    }
    EXPECT_EQ(first.Hold(Prompt(3, 2)).count, 2U);
    ASSERT_TRUE(Eventually([&] { return node.Quiet(); }));
    HitOften(first);
    EXPECT_EQ(first.Hold(Prompt(4, 2)).count, 0U);
  }
}

TEST(EngineCache, ATailInThePoolHitsBehindAHeadOnTheEngineAndForNobodyElse) {
  Node node(2);
  CachingEngine engine(node);
  StoreWhenQuiet(node, Prompt(1, 2));
  const TransferResult held = engine.Hold(Prompt(2, 4));
  ASSERT_EQ(Must(engine.Offer(Prompt(2, 4), held, 2)).count, 2U);
  EXPECT_EQ(engine.Restore(Prompt(2, 4), 2), 2U);
  EXPECT_EQ(CachingEngine(node).Restore(Prompt(2, 4)), 0U);

  const std::vector<Key> keys = Prompt(2, 4);
  const std::vector<ChunkEvent> located = Must(node.cache->Locate(engine.namespace_id, keys));
  ASSERT_EQ(located.size(), 1U);
  EXPECT_THAT(located[0].keys, testing::ElementsAre(keys[2], keys[3]));
  for (size_t position = 0; position < keys.size(); ++position) {
    EXPECT_EQ(node.cache->FindForPeer({located[0].space, keys[position]}).has_value(),
              position >= 2);
  }
}

TEST(EngineCache, AnOfferReachesATierThatMissedTheFirstStore) {
  Node node(4, {16});
  CachingEngine engine(node);
  node.gates[0].writes.Close();
  const TransferResult held = engine.Hold(Prompt(1, 4));
  // The tier is writing the first chunk, and loses the others.
  ASSERT_TRUE(Eventually([&] { return Rank(node).Store(Prompt(2, 3)) == 3; }));
  node.gates[0].writes.Open();
  ASSERT_TRUE(Eventually([&] { return node.Quiet(); }));
  ASSERT_EQ(node.TierAt(1).state.chunks, 4U);
  engine.Lookup(Prompt(1, 4), 4);  // Or the pool would prefer the newer prompt.
  ASSERT_EQ(Must(engine.Offer(Prompt(1, 4), held)).count, 4U);
  node.Drain();
  EXPECT_EQ(node.TierAt(1).state.chunks, 7U);
}

TEST(EngineCache, AnOfferKeepsItsAgeSoAStalePromptDisplacesNoNewerOne) {
  Node node(4);
  CachingEngine engine(node);
  const TransferResult stale = engine.Hold(Prompt(1, 2));
  // Nothing comes back, so the forecast values a prompt by its age.
  for (int prompt = 2; prompt < 200; ++prompt) {
    engine.Restore(Prompt(prompt, 2));
    StoreWhenQuiet(node, Prompt(prompt, 2));
  }
  const std::vector<float> worth = engine.Worth({Prompt(1, 2)[1], Prompt(198, 2)[1]});
  EXPECT_LT(worth.at(0), worth.at(1));
  EXPECT_EQ(Must(engine.Offer(Prompt(1, 2), stale)).reason, "declined");
  EXPECT_EQ(InPool(node, engine, Prompt(1, 2)), 0U);
}

TEST(EngineCache, AnOfferOutlivesARestartButNeitherAPurgeNorALostPool) {
  for (const std::string event : {"restart", "purge", "purge and lost pool"}) {
    Node node(2);
    TransferResult held;
    {
      CachingEngine engine(node);
      StoreWhenQuiet(node, Prompt(1, 2));
      held = engine.Hold(Prompt(2, 2));
    }
    ASSERT_TRUE(event == "restart" || node.cache->Purge({}, [] { return false; }).ok());
    event == "purge and lost pool" ? node.RestartWithEmptyPool() : node.Restart();
    CachingEngine engine(node);
    EXPECT_EQ(Must(engine.Offer(Prompt(2, 2), held)).reason, event == "restart" ? "" : "purged");
    EXPECT_EQ(CachingEngine(node).Restore(Prompt(2, 2)), event == "restart" ? 2U : 0U) << event;
  }
}

TEST(EngineCache, AnOfferedChunkExpiresWithTheCopyThatItsEngineLoaded) {
  Node node(2);
  const auto wall = std::make_shared<FakeClock>();
  wall->Advance(absl::Hours(500'000));
  node.options.wall_clock = wall;
  node.options.retention = {.ttl = absl::Hours(1)};
  node.Restart();
  const auto pass = [&](absl::Duration time) {
    wall->Advance(time);
    node.clock.Advance(time);
    node.cache->Tick();
  };
  CachingEngine engine(node);
  StoreWhenQuiet(node, Prompt(1, 2));
  pass(absl::Minutes(20));
  ASSERT_EQ(engine.Restore(Prompt(1, 2)), 2U);
  const TransferResult held = engine.Hold(Prompt(1, 2));
  StoreWhenQuiet(node, Prompt(2, 2));
  pass(absl::Minutes(20));
  engine.Lookup(Prompt(1, 2), 2);  // Or the pool would prefer the newer prompt.
  ASSERT_TRUE(Eventually([&] { return node.Quiet(); }));
  ASSERT_EQ(Must(engine.Offer(Prompt(1, 2), held)).count, 2U);
  pass(absl::Minutes(19));
  EXPECT_EQ(engine.Restore(Prompt(1, 2)), 2U);
  pass(absl::Minutes(1));
  EXPECT_EQ(engine.Restore(Prompt(1, 2)), 0U);
}

TEST(EngineCache, AnUnknownIdMakesAnOrdinaryStoreAndWrongOriginsAreRefused) {
  Node node(2);
  CachingEngine engine(node);
  StoreWhenQuiet(node, Prompt(1, 2));
  StoreParams late = engine.HoldOf(Prompt(2, 2));
  engine.Reset();
  const TransferResult ordinary = Must(engine.Start(std::move(late)).Wait());
  EXPECT_EQ(ordinary.count, 2U);
  EXPECT_TRUE(ordinary.origins.empty());

  TransferResult held = engine.Hold(Prompt(3, 2));
  EXPECT_THAT(std::string(engine.Offer(Prompt(3, 1), held).status().message()),
              testing::HasSubstr("2 origins for 1 chunks"));
  held.origins[1] = "short";
  EXPECT_THAT(std::string(engine.Offer(Prompt(3, 2), held).status().message()),
              testing::HasSubstr("5 bytes long"));
}

TEST(EngineCache, TheCurveCountsTheEnginesCacheAndItsHits) {
  Node node(8);
  CachingEngine engine(node);
  EXPECT_EQ(node.Stats().engines.at(0).engine_cache_bytes, 8 * kChunkBytes);
  // The engine holds two of these four prompts, and all fit only into both caches together.
  for (int request = 0; request < 40; ++request) {
    const std::vector<Key> keys = Prompt(request % 4, 4);
    engine.Restore(keys, request >= 4 && request % 4 < 2 ? 4 : 0);
    engine.Hold(keys);
  }
  const std::vector<CurvePoint> curve = node.TierAt(0).curve;
  EXPECT_LT(curve.at(0).hit_rate, 0.8);
  EXPECT_DOUBLE_EQ(curve.at(1).hit_rate, 0.9);
  node.Restart();
  EXPECT_DOUBLE_EQ(node.TierAt(0).curve.at(1).hit_rate, 0.9);
}

TEST(EngineCache, ThePromptsThatAreWorthMostAreThoseWhoseEndingHasMeantAReturn) {
  Node node(4);
  const auto end = [](Rank& engine, Node& at, int conversation, Ending ending) {
    engine.Lookup(Prompt(conversation, 2));
    LookupParams params = engine.LookupOf(Prompt(conversation, 2), 2);
    params.readers = 0;
    params.ending = ending;
    ASSERT_OK(at.cache->Lookup(params));
  };
  {
    CachingEngine engine(node);
    engine.Store(Prompt(-1, 1));
    for (int round = 0; round < 200; ++round) {
      // Which of the two comes first must not tell them apart.
      end(engine, node, 2 * round + round % 2, round % 2 == 0 ? Ending::kToolCall : Ending::kStop);
      end(engine, node, 2 * round + 1 - round % 2,
          round % 2 == 0 ? Ending::kStop : Ending::kToolCall);
      if (round >= 4) engine.Lookup(Prompt(2 * (round - 4), 3));
    }
  }
  node.Restart();
  const std::vector<float> worth =
      CachingEngine(node).Worth({Prompt(396, 2)[1], Prompt(397, 2)[1]});
  EXPECT_GT(worth.at(0), 5 * worth.at(1));
}

}  // namespace
}  // namespace kvloft
