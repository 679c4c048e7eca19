#include "server/arena/entry_index.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <random>
#include <utility>
#include <vector>

#include "tests/support/testing.h"

namespace kvloft {
namespace {

// Its first eight bytes are 0, so all such keys collide in an index whose secrets are.
ChunkId CountedId(uint64_t number) {
  ChunkId id;
  std::memcpy(&id.key.bytes[8], &number, sizeof number);
  return id;
}

ArenaEntry& AddEntry(EntryIndex& index, uint64_t number) {
  ArenaEntry& entry = index.Create();
  entry.placement.chunk.id = CountedId(number);
  entry.stage = ArenaEntry::Stage::kPublished;
  index.Insert(entry);
  return entry;
}

void RemoveEntry(EntryIndex& index, ArenaEntry& entry) {
  index.Erase(entry);
  index.Destroy(entry);
}

void ExpectBatchesToFind(const EntryIndex& index, const std::vector<ChunkId>& asked,
                         const std::vector<ArenaEntry*>& expected) {
  std::vector<ArenaEntry*> found;
  index.FindEach(asked, [&](ArenaEntry* entry) { found.push_back(entry); });
  EXPECT_TRUE(found == expected);
  found.clear();
  index.FindEachBackwards(asked, [&](ArenaEntry* entry) { found.push_back(entry); });
  EXPECT_TRUE(std::equal(found.rbegin(), found.rend(), expected.begin(), expected.end()));
}

// Adds and removes ids below `ids` at random, and compares every way to find them with a map.
void CompareWithMap(EntryIndex& index, uint64_t ids) {
  std::mt19937_64 random(1);
  std::map<uint64_t, ArenaEntry*> model;
  size_t most = 0;
  for (uint64_t step = 0; step < 4 * ids; ++step) {
    const uint64_t number = random() % ids;
    const auto known = model.find(number);
    ASSERT_EQ(index.Find(CountedId(number)), known != model.end() ? known->second : nullptr);
    if (known == model.end()) {
      model[number] = &AddEntry(index, number);
    } else {
      RemoveEntry(index, *known->second);
      model.erase(known);
    }
    most = std::max(most, model.size());
  }
  EXPECT_EQ(index.size(), model.size());
  EXPECT_EQ(index.end_number(), most);

  std::vector<ChunkId> asked;
  std::vector<ArenaEntry*> expected;
  for (uint64_t number = 0; number < ids; ++number) {
    asked.push_back(CountedId(number));
    expected.push_back(model[number]);
  }
  ExpectBatchesToFind(index, asked, expected);
}

TEST(EntryIndex, FindsWhatAMapFindsAsItGrowsAndReusesItsEntries) {
  EntryIndex index;
  CompareWithMap(index, 20'001);
}

TEST(EntryIndex, TellsIdsWithEqualHashesApart) {
  EntryIndex index(EntryIndex::Secrets{});
  CompareWithMap(index, 301);
}

TEST(EntryIndex, ABatchFollowsNeighboursOnlyWhileTheyAreTheOnesAskedFor) {
  EntryIndex index;
  std::vector<ArenaEntry*> entries(512);  // The last has no neighbour.
  for (size_t i = 0; i < entries.size(); ++i) entries[i] = &AddEntry(index, i);
  index.Erase(*entries[100]);
  std::exchange(entries[100], nullptr)->stage = ArenaEntry::Stage::kWithdrawn;
  std::vector<ChunkId> asked;
  std::vector<ArenaEntry*> expected;
  for (size_t i = 0; i < 2 * entries.size(); ++i) {
    if (i == 300) continue;
    asked.push_back(CountedId(i % entries.size()));
    expected.push_back(entries[i % entries.size()]);
  }
  ExpectBatchesToFind(index, asked, expected);
}

TEST(EntryIndex, ABatchDoesNotReturnAnEntryThatItsVisitorHasDestroyed) {
  EntryIndex index;
  AddEntry(index, 0);  // The id that a destroyed entry has.
  int found = 0;
  index.FindEach({CountedId(0), CountedId(0)}, [&](ArenaEntry* entry) {
    if (entry != nullptr && found++ == 0) RemoveEntry(index, *entry);
  });
  EXPECT_EQ(found, 1);
}

}  // namespace
}  // namespace kvloft
