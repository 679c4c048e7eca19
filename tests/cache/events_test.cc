#include <fstream>

#include "server/cache/events/change_log.h"
#include "tests/cache/node.h"

namespace kvloft {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

std::unique_ptr<EventStream> Watch(Node& node, const WatchParams& params = {}) {
  return Must(node.cache->WatchEvents(params));
}

std::vector<ChunkEvent> CatchUp(EventStream& stream) {
  std::vector<ChunkEvent> events;
  for (bool caught_up = false; !caught_up;) {
    const EventBatch batch = Must(stream.Next());
    events.insert(events.end(), batch.events.begin(), batch.events.end());
    caught_up = batch.caught_up;
  }
  return events;
}

// As in "+memory 0 1", with the positions of the keys in `keys`.
std::vector<std::string> Told(const std::vector<ChunkEvent>& events, const std::vector<Key>& keys) {
  std::vector<std::string> lines;
  for (const ChunkEvent& event : events) {
    const char* sign = event.change == Change::kEvicted ? "-" : "!";
    lines.push_back(absl::StrCat(event.change == Change::kStored ? "+" : sign, event.tier));
    for (const Key& key : event.keys) {
      absl::StrAppend(&lines.back(), " ", std::ranges::find(keys, key) - keys.begin());
    }
  }
  return lines;
}

TEST(Events, FollowAChunkThroughStoreCascadeAndEviction) {
  Node node(1, {8});
  Rank engine(node);
  const std::vector keys = {Prompt(1, 1)[0], Prompt(2, 1)[0]};
  const auto stream = Watch(node);
  for (const Key& key : keys) {
    // The drive may otherwise commit the chunk before the pool publishes it.
    node.gates[0].writes.Close();
    ASSERT_EQ(engine.Store({key}), 1U);
    node.gates[0].writes.Open();
    node.Drain();
    ASSERT_TRUE(Eventually([&] { return node.Quiet(); }));
  }
  EXPECT_THAT(Told(CatchUp(*stream), keys),
              ElementsAre("+memory 0", "+disk 0", "-memory 0", "+memory 1", "+disk 1"));
}

TEST(Events, TellOfPromotionAndOfDamage) {
  Node node(8, {8});
  const std::vector<Key> keys = Prompt(1, 2);
  for (uint32_t end = 1; end <= 2; ++end) {
    ASSERT_EQ(Rank(node).Store(Prompt(1, end), end - 1), 1U);
    node.Drain();
  }
  node.RestartWithEmptyPool();
  std::fstream(node.FileOf(1, "kvloft.data")).seekp(kChunkBytes) << "not the second chunk";
  Rank engine(node);
  const auto stream = Watch(node);
  ASSERT_EQ(engine.Restore(keys), 1U);
  ASSERT_TRUE(Eventually([&] { return node.Quiet(); }));
  EXPECT_THAT(Told(CatchUp(*stream), keys), testing::UnorderedElementsAre("+memory 0", "!disk 1"));
}

TEST(Events, NameTheNamespaceAndGroupAndMayBeLimitedToOneNamespace) {
  Node node(16);
  NamespaceSpec hybrid = PlainModel("hybrid");
  hybrid.groups.push_back({kChunkBytes, 1});
  Rank watched(node, hybrid);
  Rank other(node);
  const auto one = Watch(node, {.namespace_id = watched.namespace_id});
  const auto all = Watch(node);
  ASSERT_EQ(other.Store(Prompt(1, 1)), 1U);
  ASSERT_EQ(watched.Store(Prompt(1, 1)), 1U);

  const std::vector<ChunkEvent> events = CatchUp(*one);
  ASSERT_EQ(events.size(), 2U);
  for (uint32_t group = 0; group < 2; ++group) {
    EXPECT_EQ(events[group].name.value_or(GroupName{}).namespace_id, watched.namespace_id);
    EXPECT_EQ(events[group].name.value_or(GroupName{}).group, group);
    EXPECT_TRUE(events[group].in_memory);
  }
  EXPECT_EQ(CatchUp(*all).size(), 3U);
  EXPECT_TRUE(absl::IsNotFound(node.cache->WatchEvents({NamespaceId::Random()}).status()));
}

TEST(Events, ListWhatAnEarlierProcessLeftBeforeItsNamespaceIsOpen) {
  Node node(4, {8});
  ASSERT_EQ(Rank(node).Store(Prompt(1, 1)), 1U);
  node.Drain();
  node.Restart();
  EXPECT_THAT(CatchUp(*Watch(node)), IsEmpty());
  const std::vector<ChunkEvent> nameless = CatchUp(*Watch(node, {.list_held = true}));
  ASSERT_THAT(Told(nameless, Prompt(1, 1)), ElementsAre("+memory 0", "+disk 0"));
  EXPECT_FALSE(nameless[0].name.has_value());

  const Rank engine(node);
  const std::vector<ChunkEvent> named = CatchUp(*Watch(node, {.list_held = true}));
  EXPECT_TRUE(named.at(0).name.has_value());
  EXPECT_EQ(named[0].space, nameless[0].space);
}

TEST(Events, LocateNamesEachTierThatHoldsAKeyAndCountsNothing) {
  Node node(4, {8});
  ASSERT_EQ(Rank(node).Store(Prompt(1, 2)), 2U);
  node.Drain();
  node.RestartWithEmptyPool();
  Rank engine(node);
  const std::vector<Key> keys = Prompt(1, 3);
  ASSERT_EQ(engine.Restore(Prompt(1, 1)), 1U);
  const uint64_t lookup_tokens = node.Stats().lookup_tokens;
  EXPECT_THAT(Told(Must(node.cache->Locate(engine.namespace_id, keys)), keys),
              ElementsAre("+memory 0", "+disk 0 1"));
  EXPECT_EQ(node.Stats().lookup_tokens, lookup_tokens);
  EXPECT_TRUE(Fails(node.cache->Locate(engine.namespace_id, std::vector<Key>(131073)),
                    absl::StatusCode::kResourceExhausted, "send fewer keys"));
}

TEST(ChangeLog, AReaderThatFellBehindIsToldSoAndOthersGoOn) {
  ChangeLog log;
  uint64_t slow = log.Join();
  uint64_t just_in_time = log.Join() + 1;
  for (uint32_t level = 0; level <= ChangeLog::kCapacity; ++level) log.Append({.level = level});
  std::vector<ChunkChange> changes;
  EXPECT_TRUE(Fails(log.Read(slow, 1, changes), absl::StatusCode::kDataLoss, "watch again"));
  EXPECT_FALSE(Must(log.Read(just_in_time, 1, changes)));
  EXPECT_TRUE(Must(log.Read(just_in_time, ChangeLog::kCapacity, changes)));
  ASSERT_EQ(changes.size(), ChangeLog::kCapacity);
  EXPECT_EQ(changes.front().level, 1U);
  EXPECT_EQ(changes.back().level, ChangeLog::kCapacity);
}

}  // namespace
}  // namespace kvloft
