// Bits that flip in the pool, and files that vanish, while the cache is running.

#include <filesystem>

#include "server/cache/tiering/patrol.h"
#include "tests/cache/node.h"

namespace kvloft {
namespace {

// Chunks that went into an empty pool lie in the order of their chain.
void FlipInPool(const Node& node, uint64_t offset_bytes) {
  node.pool().memory()[offset_bytes] ^= std::byte{1};
}

void PatrolOneStep(Node& node) {
  node.clock.Advance(Patrol::kStepInterval);
  node.cache->Tick();
  node.workers.WaitUntilIdle();
}

TEST(PoolDamage, ThatReachesATierIsAMissThereTooAndOneStoreMendsBoth) {
  Node node(16, {16});
  Rank engine(node);
  node.gates[0].writes.Close();
  ASSERT_EQ(engine.Store(Prompt(1, 8)), 8U);
  FlipInPool(node, 5 * kChunkBytes);
  node.gates[0].writes.Open();
  node.Drain();
  EXPECT_EQ(engine.Restore(Prompt(1, 8)), 5U);
  EXPECT_EQ(node.TierAt(0).checksum_failures, 1U);
  EXPECT_EQ(MissedChunks(node, "damaged"), 3U);
  ASSERT_EQ(engine.Store(Prompt(1, 8)), 8U);
  node.Drain();
  node.RestartWithEmptyPool();
  EXPECT_EQ(Rank(node).Restore(Prompt(1, 8)), 8U);
}

TEST(PoolDamage, IsFoundInAChunkOfWhichOnlySomeBlocksAreLoaded) {
  Node node(16);
  Rank engine(node);
  ASSERT_EQ(engine.Store(Prompt(1, 2)), 2U);
  FlipInPool(node, kChunkBytes - 1);
  LoadParams params = engine.LoadOf(engine.Lookup(Prompt(1, 2)));
  params.transfer.blocks[0][0] = -1;
  const TransferResult result = Must(engine.Start(params).Wait());
  EXPECT_EQ(result.count, 0U);
  EXPECT_EQ(result.reason, "damaged");
}

TEST(PoolDamage, AChunkWithoutItsChecksumYetIsServedAndNotTakenForDamaged) {
  ThreadPool checkers("checkers", 1);
  std::promise<void> release;
  checkers.Post([released = release.get_future()] { released.wait(); });
  Node node(16);
  node.checkers = &checkers;
  Rank first(node, PlainModel(), 0, 2);
  Rank second(node, PlainModel(), 1, 2);
  const std::vector<Key> keys = Prompt(1, 4);
  first.Compute(keys), second.Compute(keys);
  Pending store = first.Start(first.StoreOf(keys, 0, "store"));
  EXPECT_EQ(second.Start(second.StoreOf(keys, 0, "store")).Count(), 4U);
  EXPECT_EQ(store.Count(), 4U);
  node.clock.Advance(Patrol::kRoundInterval);
  PatrolOneStep(node);
  EXPECT_EQ(Rank(node).Restore(keys), 4U);
  EXPECT_EQ(node.TierAt(0).checksum_failures, 0U);
  release.set_value();
}

TEST(PoolDamage, AnEngineThatWritesToItsBlocksDuringALoadCostsThePoolNothing) {
  // Pieces this small are not streamed, so they are checksummed in the engine's memory.
  const NamespaceSpec model = PlainModel("small", 2048);
  const std::vector<Key> keys = Prompt(1, 4);
  Node node(16);
  Rank careful(node, model);
  ASSERT_EQ(careful.Store(keys), 4U);
  node.workers.WaitUntilIdle();
  node.engines_overwrite_loads = true;
  Rank careless(node, model);
  EXPECT_EQ(Must(careless.Start(careless.LoadOf(careless.Lookup(keys))).Wait()).reason,
            "copy_failed");
  EXPECT_EQ(node.TierAt(0).checksum_failures, 0U);
  EXPECT_EQ(careful.Restore(keys), 4U);
}

TEST(PoolPatrol, ChecksWhatWasLoadedInSlicesFirstAndReplacesItFromATier) {
  Node node(16, {16});
  const std::vector<Key> keys = Prompt(1, 4);
  ASSERT_EQ(Rank(node).Store(keys), 4U);
  node.Drain();
  FlipInPool(node, 2 * kChunkBytes);
  Rank first(node, PlainModel(), 0, 2);
  Rank second(node, PlainModel(), 1, 2);
  const auto load_in_slices = [&] {
    const LookupResult hit = first.Lookup(keys);
    EXPECT_EQ(first.Start(first.LoadOf(hit)).Count(), 4U);
    EXPECT_EQ(second.Start(second.LoadOf(hit)).Count(), 4U);
  };
  load_in_slices();
  PatrolOneStep(node);
  EXPECT_EQ(node.TierAt(0).checksum_failures, 1U);
  EXPECT_TRUE(Eventually([&] { return node.TierAt(0).state.chunks == 4; }));
  load_in_slices();
  EXPECT_TRUE(first.Holds(keys, 2));
}

TEST(PoolPatrol, FindsDamageThatNobodyLoadsAndReadsNoFasterThanItsRate) {
  constexpr uint64_t kLargeBytes = 3 * Patrol::kStepBytes + 100;
  Node node(2 * kLargeBytes / kChunkBytes);
  const NamespaceId space = Must(node.cache->OpenNamespace(PlainModel("large", kLargeBytes)));
  std::vector<std::byte> chunk(kLargeBytes, std::byte{7});
  node.cache->StoreInline(space, Prompt(1, 1), 0, absl::MakeSpan(chunk), [](const auto&) {});
  node.workers.WaitUntilIdle();
  const auto steps_until_damage = [&] {
    node.clock.Advance(Patrol::kRoundInterval);
    for (int steps = 1; steps < 10; ++steps) {
      PatrolOneStep(node);
      if (node.TierAt(0).checksum_failures > 0) return steps;
    }
    return 0;
  };
  EXPECT_EQ(steps_until_damage(), 0);
  FlipInPool(node, kLargeBytes - 1);
  EXPECT_EQ(steps_until_damage(), 4);
  EXPECT_EQ(node.TierAt(0).state.chunks, 0U);
}

TEST(PoolRenewal, WaitsForAStoreThatIsWritingAndKeepsItsChunks) {
  Node node(16);
  const auto tick_until = [&](auto condition) {
    return Eventually([&] {
      PatrolOneStep(node);
      return condition(node.TierAt(0).state);
    });
  };
  {
    Rank engine(node);
    ASSERT_EQ(engine.Store(Prompt(1, 4)), 4U);
    engine.copies->Close();
    engine.Compute(Prompt(2, 4));
    Pending store = engine.Start(engine.StoreOf(Prompt(2, 4)));
    std::filesystem::remove_all(node.FileOf(0, ""));
    EXPECT_TRUE(tick_until([](const TierState& pool) {
      return !pool.healthy && pool.last_error.ends_with("a transfer is writing to its memory");
    }));
    engine.copies->Open();
    EXPECT_EQ(store.Count(), 4U);
    ASSERT_TRUE(tick_until([](const TierState& pool) { return pool.healthy; }));
  }
  node.Restart();
  Rank engine(node);
  EXPECT_EQ(engine.Restore(Prompt(1, 4)), 4U);
  EXPECT_EQ(engine.Restore(Prompt(2, 4)), 4U);
}

}  // namespace
}  // namespace kvloft
