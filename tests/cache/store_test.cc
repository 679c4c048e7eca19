// Stores, with groups, ranks and fencing.

#include "tests/cache/node.h"

namespace kvloft {
namespace {

constexpr auto kInvalid = absl::StatusCode::kInvalidArgument;

// Full attention, and a recurrent state of another size.
NamespaceSpec HybridModel() {
  return {.name = "hybrid", .chunk_tokens = kChunkTokens, .groups = {{kChunkBytes}, {5000, 1}}};
}

StoreParams WithStatesAt(StoreParams params, const std::vector<uint32_t>& boundaries) {
  std::vector<int32_t>& ids = params.transfer.blocks[1];
  for (size_t i = 0; i < ids.size(); ++i) {
    if (std::ranges::count(boundaries, params.transfer.start + i / 2 + 1) == 0) ids[i] = -1;
  }
  return params;
}

uint64_t Dropped(const Node& node, const std::string& reason) {
  return node.TierAt(0).dropped_chunks.at(reason);
}

TEST(Store, CopiesOnlyTheChunksThatAreNew) {
  Node node(16);
  Rank engine(node);
  EXPECT_EQ(engine.Store(Prompt(1, 4)), 4U);
  EXPECT_EQ(engine.Store(Prompt(1, 7), 2), 5U);
  EXPECT_EQ(node.TierAt(0).written_bytes, 7 * kChunkBytes);
  EXPECT_EQ(engine.Restore(Prompt(1, 9)), 7U);
}

TEST(Store, TwoRanksAndTwoGroupsHitWhereEveryGroupAgreesAlsoFromDisk) {
  Node node(32, {32});
  const std::vector<Key> keys = Prompt(1, 8);
  {
    Rank first(node, HybridModel(), 0, 2);
    Rank second(node, HybridModel(), 1, 2);
    first.Compute(keys), second.Compute(keys);
    EXPECT_EQ(first.Start(WithStatesAt(first.StoreOf(keys, 0, "s"), {3, 6})).Count(), 8U);
    EXPECT_EQ(first.Lookup(keys).count, 0U);
    EXPECT_EQ(second.Start(WithStatesAt(second.StoreOf(keys, 0, "s"), {3, 6})).Count(), 8U);
    node.Drain();
  }
  node.RestartWithEmptyPool();
  Rank first(node, HybridModel(), 0, 2);
  Rank second(node, HybridModel(), 1, 2);
  const LookupResult hit = first.Lookup(keys);
  ASSERT_EQ(hit.count, 6U);
  EXPECT_EQ(node.Stats().missed_tokens["incomplete"], 2 * kChunkTokens);
  for (Rank* rank : {&first, &second}) {
    EXPECT_EQ(node.Stats().leases, 1U);
    EXPECT_EQ(rank->Start(rank->LoadOf(hit)).Count(), 6U);
    for (uint32_t position = 0; position < 6; ++position) EXPECT_TRUE(rank->Holds(keys, position));
    EXPECT_TRUE(rank->Holds(keys, 5, 1));
  }
  EXPECT_EQ(node.TierAt(1).hit_tokens, 6 * kChunkTokens);

  Rank alone(node, HybridModel());
  EXPECT_EQ(alone.Restore(Prompt(1, 5)), 3U);
  EXPECT_EQ(alone.Restore(Prompt(1, 2)), 0U);
  EXPECT_EQ(alone.Restore(keys, 4), 2U);
}

TEST(Store, ASlidingWindowNeedsOnlyItsLastChunks) {
  Node node(32);
  Rank engine(node, {.name = "window", .chunk_tokens = 1, .groups = {{kChunkBytes, 3}}});
  ASSERT_EQ(engine.Store(Prompt(1, 9), 5), 4U);
  EXPECT_EQ(engine.Restore(Prompt(1, 12)), 9U);
  EXPECT_EQ(engine.Restore(Prompt(1, 8)), 8U);
  EXPECT_EQ(engine.Restore(Prompt(1, 7)), 0U);
  EXPECT_EQ(engine.Restore(Prompt(1, 7), 5), 2U);
}

TEST(Store, ModelsThatShareKeysAndFoldersNeverShareChunks) {
  Node node(32, {32});
  NamespaceSpec other_weights = PlainModel("a");
  other_weights.fingerprint["weights"] = "2";
  NamespaceSpec other_tenant = PlainModel("a");
  other_tenant.tenant = "t";
  {
    Rank a(node, PlainModel("a"));
    Rank b(node, PlainModel("b", 3 * kChunkBytes));
    ASSERT_EQ(a.Store(Prompt(1, 4)), 4U);
    ASSERT_EQ(b.Store(Prompt(1, 3)), 3U);
    node.Drain();
  }
  node.RestartWithEmptyPool();
  EXPECT_EQ(Rank(node, PlainModel("a")).Restore(Prompt(1, 4)), 4U);
  EXPECT_EQ(Rank(node, PlainModel("b", 3 * kChunkBytes)).Restore(Prompt(1, 4)), 3U);
  for (const NamespaceSpec& spec : {other_weights, other_tenant, PlainModel("b")}) {
    EXPECT_EQ(Rank(node, spec).Restore(Prompt(1, 4)), 0U);
  }
}

TEST(Store, TwoEnginesStoringOneKeyAtOnceAreNeverMixed) {
  Node node(16);
  const std::vector<Key> keys = Prompt(1, 4);
  Rank a0(node, PlainModel(), 0, 2);
  Rank a1(node, PlainModel(), 1, 2);
  Rank b0(node, PlainModel(), 0, 2);
  Rank b1(node, PlainModel(), 1, 2);
  a0.Compute(keys, 0, 1), a1.Compute(keys, 0, 1), b0.Compute(keys, 0, 2), b1.Compute(keys, 0, 2);
  EXPECT_EQ(a0.Start(a0.StoreOf(keys, 0, "a")).Count(), 4U);
  EXPECT_EQ(b1.Start(b1.StoreOf(keys, 0, "b")).Count(), 4U);
  EXPECT_EQ(a0.Lookup(keys).count, 0U);
  EXPECT_EQ(b0.Start(b0.StoreOf(keys, 0, "b")).Count(), 4U);
  EXPECT_EQ(a1.Start(a1.StoreOf(keys, 0, "a")).Count(), 4U);

  Rank reader(node);
  ASSERT_EQ(reader.Start(reader.LoadOf(reader.Lookup(keys))).Count(), 4U);
  for (uint32_t position = 0; position < 4; ++position) {
    EXPECT_TRUE(reader.Holds(keys, position, 0, 2));
  }
  EXPECT_EQ(node.TierAt(0).state.used_bytes, 4 * kChunkBytes);
}

TEST(Store, BlocksReusedAfterACancelAreNeverPublishedEvenAcrossARestart) {
  Node node(16, {16});
  const std::vector<Key> keys = Prompt(1, 4);
  {
    Rank engine(node);
    engine.Compute(keys);
    engine.copies->Close();
    Pending store = engine.Start(engine.StoreOf(keys));
    ASSERT_TRUE(Eventually([&] { return engine.copies->held() == 2; }));
    store.fence->Cancel();
    engine.Compute(Prompt(2, 4));
    engine.copies->Open();
    EXPECT_EQ(Must(store.Wait()).reason, "cancelled");
    EXPECT_EQ(Dropped(node, "cancelled"), 4U);
    EXPECT_EQ(engine.Restore(keys), 0U);
  }
  node.Restart();
  EXPECT_EQ(Rank(node).Restore(keys), 0U);
}

TEST(Store, WhenOneRankFailsTheOthersLearnItAndTheRoomIsReclaimed) {
  Node node(16);
  Rank first(node, PlainModel(), 0, 2);
  Rank second(node, PlainModel(), 1, 2);
  first.copies->failing = true;
  const TransferResult own = Must(first.Start(first.StoreOf(Prompt(1, 4), 0, "s")).Wait());
  EXPECT_EQ(own.count, 0U);
  EXPECT_EQ(own.reason, "copy_failed");
  EXPECT_EQ(node.TierAt(0).state.used_bytes, 0U);
  const TransferResult late = Must(second.Start(second.StoreOf(Prompt(1, 4), 0, "s")).Wait());
  EXPECT_EQ(late.count, 0U);
  EXPECT_EQ(late.reason, "incomplete");
  EXPECT_EQ(Dropped(node, "copy_failed"), 4U);
  EXPECT_EQ(node.Stats().engines[0].last_error, "the GPU fell off the bus");
}

TEST(Store, AHalfFilledStoreEndsWithItsRankOrWhenItIsOverdue) {
  Node node(16);
  Rank dies(node, PlainModel(), 0, 2);
  Rank lives(node, PlainModel(), 0, 2);
  ASSERT_EQ(dies.Start(dies.StoreOf(Prompt(1, 4), 0, "a")).Count(), 4U);
  ASSERT_EQ(lives.Start(lives.StoreOf(Prompt(2, 3), 0, "b")).Count(), 3U);
  node.cache->Detach(dies.attachment);
  EXPECT_TRUE(dies.mapping.expired());
  EXPECT_EQ(node.TierAt(0).state.used_bytes, 3 * kChunkBytes);
  node.clock.Advance(absl::Seconds(31));
  node.cache->Tick();
  EXPECT_EQ(node.TierAt(0).state.used_bytes, 0U);
  EXPECT_EQ(Dropped(node, "incomplete"), 7U);
}

TEST(Store, SlicesThatDoNotTileOrAgreeAreRefused) {
  Node node(16);
  Rank first(node, PlainModel(), 0, 2);
  Rank second(node, PlainModel(), 1, 2);
  StoreParams alone = first.StoreOf(Prompt(1, 2));
  alone.slices = 1;
  EXPECT_TRUE(Fails(first.Start(alone).Wait(), kInvalid, "no slice writes"));
  ASSERT_EQ(first.Start(first.StoreOf(Prompt(1, 2), 0, "twice")).Count(), 2U);
  EXPECT_TRUE(
      Fails(first.Start(first.StoreOf(Prompt(1, 2), 0, "twice")).Wait(), kInvalid, "two slices"));
  ASSERT_EQ(first.Start(first.StoreOf(Prompt(1, 2), 0, "keys")).Count(), 2U);
  EXPECT_TRUE(
      Fails(second.Start(second.StoreOf(Prompt(2, 2), 0, "keys")).Wait(), kInvalid, "must agree"));
  EXPECT_EQ(node.TierAt(0).state.used_bytes, 0U);
}

TEST(Store, WrongRequestsNameTheirCauseAndChangeNothing) {
  Node node(4);
  Rank engine(node);
  ASSERT_EQ(engine.Store(Prompt(1, 4)), 4U);
  const auto refused = [&](auto change, absl::StatusCode code, const std::string& text) {
    StoreParams params = engine.StoreOf(Prompt(2, 2));
    change(params);
    return Fails(engine.Start(params).Wait(), code, text);
  };
  EXPECT_TRUE(refused([](auto& p) { p.transfer.blocks[0][1] = 256; }, kInvalid, "block id 256"));
  EXPECT_TRUE(refused([](auto& p) { p.transfer.blocks[0].pop_back(); }, kInvalid, "3 block ids"));
  EXPECT_TRUE(refused([](auto& p) { p.transfer.blocks.clear(); }, kInvalid, "0 lists"));
  EXPECT_TRUE(refused([](auto& p) { p.transfer.start = 1; }, kInvalid, "only 2 keys"));
  EXPECT_TRUE(refused([](auto& p) { p.transfer.start = UINT32_MAX; }, kInvalid, "only 2 keys"));
  EXPECT_TRUE(refused([](auto& p) { p.transfer.fence_slot = 1024; }, kInvalid, "fence slot"));
  EXPECT_TRUE(refused([](auto& p) { p.transfer.fence_generation = 0; }, kInvalid, "no fence"));
  EXPECT_TRUE(refused([](auto& p) { p.slices = 2; }, kInvalid, "store_id"));
  EXPECT_TRUE(refused([](auto& p) { p.transfer.memory = MemoryId{9}; }, absl::StatusCode::kNotFound,
                      "register it again"));
  EXPECT_TRUE(Fails(node.cache->OpenNamespace(PlainModel("m", 4095)), kInvalid, "4 KiB to 256"));
  EXPECT_EQ(engine.Restore(Prompt(1, 4)), 4U);
}

TEST(Store, APoolFullOfLeasesDropsStoresAndCountsThem) {
  Node node(4);
  Rank engine(node);
  ASSERT_EQ(engine.Store(Prompt(1, 4)), 4U);
  const LookupResult hit = engine.Lookup(Prompt(1, 4));
  EXPECT_EQ(engine.Store(Prompt(2, 3)), 0U);
  EXPECT_EQ(Dropped(node, "pool_full"), 3U);
  node.cache->Release(*hit.lease);
  EXPECT_EQ(engine.Store(Prompt(2, 3)), 3U);
  EXPECT_EQ(Rank(node, PlainModel("large", 5 * kChunkBytes)).Store(Prompt(1, 1)), 0U);
  EXPECT_EQ(Dropped(node, "too_large"), 1U);
}

TEST(Store, TailsGoBeforeHeadsInEveryTierAndAfterARestart) {
  for (const bool restart : {false, true}) {
    Node node(8, {12});
    ASSERT_EQ(Rank(node).Store(Prompt(1, 10)), 8U);  // Its own tail does not evict its head.
    node.Drain();
    if (restart) node.Restart();
    Rank engine(node);
    ASSERT_EQ(engine.Store(Prompt(2, 6)), 6U);
    node.Drain();
    EXPECT_EQ(engine.Restore(Prompt(1, 10)), 6U);
    EXPECT_EQ(node.TierAt(0).hit_tokens, 2 * kChunkTokens);
  }
}

TEST(Store, AHeadEvictsItsOwnTailInEveryTier) {
  for (const bool with_disk : {false, true}) {
    Node node(with_disk ? 32 : 8, std::vector<uint64_t>(with_disk, 8));
    ASSERT_EQ(Rank(node).Store(Prompt(1, 16), 8), 8U);
    node.Drain();
    EXPECT_GE(Rank(node).Store(Prompt(1, 16)), 8U);
    node.Drain();
    if (with_disk) node.RestartWithEmptyPool();
    EXPECT_EQ(Rank(node).Restore(Prompt(1, 16)), 8U);
  }
}

TEST(Store, TheCountEndsAtAChunkThatIsLeftOutAndNotHeld) {
  Node node(16);
  Rank engine(node);
  engine.Compute(Prompt(1, 3));
  StoreParams params = engine.StoreOf(Prompt(1, 3));
  params.transfer.blocks[0][2] = -1;
  EXPECT_EQ(engine.Start(params).Count(), 1U);
  EXPECT_EQ(engine.Restore(Prompt(1, 3), 2), 1U);
}

TEST(Store, AChainLongerThanTheDiskKeepsItsHeadThere) {
  Node node(32, {4});
  ASSERT_EQ(Rank(node).Store(Prompt(1, 10)), 10U);
  node.Drain();
  EXPECT_EQ(node.TierAt(1).dropped_chunks["tier_full"], 6U);
  node.RestartWithEmptyPool();
  EXPECT_EQ(Rank(node).Restore(Prompt(1, 10)), 4U);
}

TEST(Store, AStuckTierLosesItsBacklogAndDelaysNobody) {
  Node node(16, {512, 512});
  Rank engine(node);
  node.gates[0].writes.Close();
  for (int conversation = 0; conversation < 50; ++conversation) {
    ASSERT_EQ(engine.Store(Prompt(conversation, 8)), 8U);
    ASSERT_EQ(engine.Restore(Prompt(conversation, 8)), 8U);
    ASSERT_TRUE(Eventually([&] { return node.TierAt(2).backlog_bytes == 0; }));
    ASSERT_LE(node.TierAt(1).backlog_bytes, 32 * kChunkBytes);
  }
  EXPECT_EQ(node.TierAt(2).state.chunks, 400U);
  EXPECT_EQ(node.TierAt(0).state.pinned_bytes, 2 * kChunkBytes);
  EXPECT_FALSE(node.cache->Drain([] { return true; }));
  node.gates[0].writes.Open();
  node.Drain();
  TierStats slow = node.TierAt(1);
  EXPECT_EQ(slow.state.chunks, 16U);
  EXPECT_EQ(slow.dropped_chunks["backlog"], 400U - 16U);
}

}  // namespace
}  // namespace kvloft
