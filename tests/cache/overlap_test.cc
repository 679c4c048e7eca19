// Copies that overlap the writes and reads of a drive.

#include "server/cache/write/copy_watcher.h"
#include "tests/cache/node.h"

namespace kvloft {
namespace {

// Starts a store of four chunks, and holds its two batches before they are copied.
Pending StartHeldStore(Rank& engine, const std::vector<Key>& keys) {
  engine.Compute(keys);
  engine.copies->Close();
  Pending store = engine.Start(engine.StoreOf(keys));
  EXPECT_TRUE(Eventually([&] { return engine.copies->held() == 2; }));
  return store;
}

uint64_t DroppedByDrive(const Node& node) {
  uint64_t chunks = 0;
  for (const auto& [reason, count] : node.TierAt(1).dropped_chunks) chunks += count;
  return chunks;
}

TEST(Overlap, EachDriveWritesTheHeadOfAStoreBeforeItsTailIsCopied) {
  Node node(64, {16, 16});
  const std::vector<Key> keys = Prompt(1, 4);
  {
    Rank engine(node);
    Pending store = StartHeldStore(engine, keys);
    engine.copies->Release(0);
    for (const size_t level : {1, 2}) {
      EXPECT_TRUE(Eventually([&] { return node.TierAt(level).written_bytes == 2 * kChunkBytes; }));
    }
    EXPECT_FALSE(store.done());
    engine.copies->Open();
    EXPECT_EQ(store.Count(), 4U);
    node.Drain();
    EXPECT_EQ(node.TierAt(2).written_bytes, 4 * kChunkBytes);
  }
  node.RestartWithEmptyPool();
  EXPECT_EQ(Rank(node).Restore(keys), 4U);
}

TEST(Overlap, ACancelledStoreLeavesOnADriveOnlyWhatWasCopiedBefore) {
  Node node(64, {16});
  const std::vector<Key> keys = Prompt(1, 4);
  {
    Rank engine(node);
    Pending store = StartHeldStore(engine, keys);
    engine.copies->Release(0);
    EXPECT_TRUE(Eventually([&] { return node.TierAt(1).written_bytes == 2 * kChunkBytes; }));
    store.fence->Cancel();
    engine.Compute(Prompt(2, 4));
    engine.copies->Open();
    EXPECT_EQ(Must(store.Wait()).reason, "cancelled");
    node.Drain();
    EXPECT_TRUE(Eventually([&] { return node.Quiet(); }));
    EXPECT_EQ(DroppedByDrive(node), 0U);
  }
  node.RestartWithEmptyPool();
  EXPECT_EQ(Rank(node).Restore(keys), 2U);
}

TEST(Overlap, AStoreReachesTheDriveThoughAnEarlierOneOfItsKeysFails) {
  // The smaller pool lets one write begin, and leaves the others in the backlog.
  for (const uint64_t pool_chunks : {8, 64}) {
    Node node(pool_chunks, {16});
    const std::vector<Key> keys = Prompt(1, 4);
    {
      Rank failing(node);
      Pending store = StartHeldStore(failing, keys);
      EXPECT_EQ(Rank(node).Store(keys), 4U);
      failing.copies->failing = true;
      failing.copies->Open();
      EXPECT_EQ(store.Count(), 0U);
      node.Drain();
    }
    node.RestartWithEmptyPool();
    EXPECT_EQ(Rank(node).Restore(keys), 4U);
  }
}

TEST(Overlap, ATierHearsOfEachFilledPartOfAChunkAndOfNoMore) {
  Node node(16);
  std::vector<Reservation::Slot> slots(2);
  std::vector<std::vector<uint64_t>> heard(2);
  for (size_t i = 0; i < slots.size(); ++i) {
    slots[i].pin = node.pool().arena().Allocate({.size_bytes = 5000});
    slots[i].source = std::make_shared<WriteSource>(node.pool().Pages(slots[i].pin));
    slots[i].source->Follow(
        [&, i](uint64_t filled_bytes, bool) { heard[i].push_back(filled_bytes); });
  }
  CopyWatcher watcher(absl::MakeSpan(slots), 2000);
  const std::vector<std::byte> bytes(1250);
  for (int piece = 0; piece < 8; ++piece) watcher.Add(bytes);
  watcher.Finish();
  EXPECT_THAT(heard[0], testing::ElementsAre(0, 2500, 2 * kPageBytes));
  EXPECT_THAT(heard[1], testing::ElementsAre(0, 2500, 5000, 2 * kPageBytes));
}

TEST(Overlap, APoolOfTwoChunksReadsOneWhileTheOtherIsCopied) {
  Node node(2, {16});
  Rank engine(node);
  for (const int prompt : {1, 2}) {
    ASSERT_EQ(engine.Store(Prompt(prompt, 2)), 2U);
    node.Drain();
  }
  engine.copies->Close();
  Pending load = engine.Start(engine.LoadOf(engine.Lookup(Prompt(1, 2))));
  EXPECT_TRUE(Eventually([&] { return node.TierAt(0).written_bytes == 6 * kChunkBytes; }));
  engine.copies->Open();
  EXPECT_EQ(load.Count(), 2U);
}

}  // namespace
}  // namespace kvloft
