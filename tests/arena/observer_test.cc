#include "absl/container/flat_hash_set.h"
#include "server/arena/arena.h"
#include "tests/support/chunks.h"
#include "tests/support/testing.h"

namespace kvloft {
namespace {

using testing::ElementsAre;
using testing::Pair;

ChunkId IdOf(int number) { return TestChunk(number).id; }
bool Add(Arena& arena, int number) { return arena.Publish(arena.Allocate(TestChunk(number))); }

TEST(Observer, HearsOfPublishedChunksAloneAndInOrder) {
  Arena arena(2, {}, [](uint32_t) {});
  std::vector<std::pair<ChunkId, Change>> heard;
  arena.Observe([&](const ChunkId& id, Change change) { heard.emplace_back(id, change); });
  Add(arena, 1);
  Add(arena, 1);
  arena.Allocate(TestChunk(9));
  Add(arena, 2);
  Add(arena, 3);
  const Pin pin = arena.Find(IdOf(3));
  arena.Erase(pin);
  arena.Erase(pin);
  arena.Observe(nullptr);
  Add(arena, 4);
  EXPECT_THAT(heard, ElementsAre(Pair(IdOf(1), Change::kStored), Pair(IdOf(2), Change::kStored),
                                 Pair(IdOf(1), Change::kEvicted), Pair(IdOf(3), Change::kStored),
                                 Pair(IdOf(3), Change::kDiscarded)));
}

TEST(Listing, NamesWhatStaysWhileOtherChunksComeAndGo) {
  constexpr int kChunks = 3000;
  Arena arena(2 * uint64_t{kChunks}, {}, [](uint32_t) {});
  for (int number = 0; number < kChunks; ++number) Add(arena, number);
  std::vector<ChunkId> ids;
  ListCursor cursor = arena.List(0, ids);
  ASSERT_LT(ids.size(), kChunks / 2);
  for (int number = 1; number < kChunks; number += 2) arena.Erase(arena.Find(IdOf(number)));
  for (int number = kChunks; number < kChunks + 500; ++number) Add(arena, number);
  while (cursor) cursor = arena.List(*cursor, ids);

  const absl::flat_hash_set<ChunkId> listed(ids.begin(), ids.end());
  EXPECT_EQ(listed.size(), ids.size());
  for (int number = 0; number < kChunks; number += 2) EXPECT_TRUE(listed.contains(IdOf(number)));
  for (int number = kChunks / 2 + 1; number < kChunks; number += 2) {
    EXPECT_FALSE(listed.contains(IdOf(number)));
  }
}

}  // namespace
}  // namespace kvloft
