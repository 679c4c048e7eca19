// Seeded random traffic, checked against what the cache must hold.

#include <list>
#include <map>
#include <random>

#include "tests/cache/node.h"

namespace kvloft {
namespace {

// Prompts that branch from a few shared beginnings.
std::vector<Key> RandomPrompt(std::mt19937& random) {
  const int branch = static_cast<int>(random() % 12);
  const size_t length = 1 + random() % 12;
  std::vector<Key> keys = Prompt(100 + branch, length);
  const std::vector<Key> shared = Prompt(branch % 3, std::min<size_t>(length, 3));
  std::ranges::copy(shared, keys.begin());
  return keys;
}

// One tier with tail-first LRU.
class Model {
 public:
  explicit Model(size_t capacity) : capacity_(capacity) {}

  uint32_t Lookup(absl::Span<const Key> keys) {
    uint32_t count = 0;
    while (count < keys.size() && std::ranges::count(warmest_first_, keys[count]) > 0) ++count;
    Touch(keys.first(count));
    return count;
  }

  uint32_t Store(absl::Span<const Key> keys) {
    Touch(keys.subspan(0, capacity_));
    if (warmest_first_.size() > capacity_) warmest_first_.resize(capacity_);
    return std::min(keys.size(), capacity_);
  }

  size_t size() const { return warmest_first_.size(); }

 private:
  void Touch(absl::Span<const Key> keys) {
    for (const Key& key : keys) warmest_first_.remove(key);
    warmest_first_.insert(warmest_first_.begin(), keys.begin(), keys.end());
  }

  const size_t capacity_;
  std::list<Key> warmest_first_;
};

class Seeded : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(Seeds, Seeded, testing::Range(1, 5));

// With a disk, the model is the disk: a drained chunk is served for as long as that keeps it.
TEST_P(Seeded, HitsAreExactlyThoseOfTailFirstLru) {
  for (const bool with_disk : {false, true}) {
    std::mt19937 random(GetParam());
    const uint64_t capacity = (with_disk ? 30 : 8) + random() % 30;
    Node node(with_disk ? 14 : capacity,
              with_disk ? std::vector{capacity} : std::vector<uint64_t>(), Policy::kLru);
    Rank engine(node);
    Model model(capacity);
    uint64_t hits = 0;
    for (int step = 0; step < 300; ++step) {
      const std::vector<Key> keys = RandomPrompt(random);
      if (random() % 2 == 0) {
        ASSERT_EQ(engine.Store(keys), model.Store(keys)) << "step " << step;
        node.Drain();
      } else {
        const uint32_t expected = model.Lookup(keys);
        ASSERT_EQ(engine.Restore(keys), expected) << "step " << step;
        hits += expected;
      }
      ASSERT_EQ(node.Stats().tiers.back().state.chunks, model.size()) << "step " << step;
    }
    EXPECT_EQ(node.Stats().hit_tokens, hits * kChunkTokens);
    EXPECT_GT(hits, 200U);
  }
}

// One engine's traffic, with cancels and failures. Restore checks every byte that arrives.
uint64_t RunEngine(Node& node, const NamespaceSpec& spec, uint32_t seed) {
  std::mt19937 random(seed);
  Rank engine(node, spec);
  Rank first(node, spec, 0, 2);
  Rank second(node, spec, 1, 2);
  uint64_t hits = 0;
  for (int step = 0; step < 60; ++step) {
    const std::vector<Key> keys = RandomPrompt(random);
    const uint32_t start = random() % 4 == 0 ? random() % keys.size() : 0;
    engine.copies->failing = random() % 16 == 0;
    node.gates[0].reads.failing = random() % 16 == 0;
    node.gates[0].writes.failing = random() % 16 == 0;
    if (const uint32_t choice = random() % 8; choice < 2) {
      engine.Store(keys, start);
    } else if (choice == 2) {
      first.Compute(keys), second.Compute(keys);
      const std::string id = absl::StrCat(seed, "/", step);
      Pending a = first.Start(first.StoreOf(keys, start, id));
      Pending b = second.Start(second.StoreOf(keys, start, id));
      if (random() % 3 == 0) b.fence->Cancel();
      EXPECT_OK(a.Wait());
      EXPECT_OK(b.Wait());
    } else if (choice == 3) {
      if (const LookupResult hit = engine.Lookup(keys); hit.lease && random() % 2 == 0) {
        Pending load = engine.Start(engine.LoadOf(hit));
        load.fence->Cancel();
        EXPECT_OK(load.Wait());
      }
    } else {
      hits += engine.Restore(keys, start);
    }
    node.clock.Advance(absl::Milliseconds(random() % 100));
    node.cache->Tick();
  }
  for (const Rank* rank : {&engine, &first, &second}) node.cache->Detach(rank->attachment);
  return hits;
}

TEST_P(Seeded, ConcurrentEnginesGetExactBytesOrAMissThroughFaultsAndRestarts) {
  std::mt19937 random(GetParam());
  const NamespaceSpec hybrid{.name = "h", .chunk_tokens = 4, .groups = {{5000}, {20000, 2}}};
  Node node(40, {120, 300});
  for (int life = 0; life < 3; ++life) {
    std::vector<std::future<uint64_t>> engines;
    for (const NamespaceSpec& spec : {PlainModel(), PlainModel(), hybrid}) {
      engines.push_back(std::async(std::launch::async, RunEngine, std::ref(node), spec, random()));
    }
    uint64_t hits = 0;
    for (auto& engine : engines) hits += engine.get();
    EXPECT_GT(hits, 40U);
    ASSERT_TRUE(Eventually([&] { return node.Quiet(); }));

    const CacheStats stats = node.Stats();
    uint64_t accounted_tokens = stats.hit_tokens;
    for (const auto& [reason, tokens] : stats.missed_tokens) accounted_tokens += tokens;
    EXPECT_EQ(accounted_tokens, stats.lookup_tokens);
    for (const TierStats& tier : stats.tiers) EXPECT_EQ(tier.checksum_failures, 0U);
    node.pool_chunks = 24 + random() % 32;
    node.disk_chunks[0] = 60 + random() % 120;
    node.Restart();
  }
}

}  // namespace
}  // namespace kvloft
