// What the cache has learned, and what is left of a write budget, outlive the process.

#include <chrono>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "server/arena/format/access_log_name.h"
#include "server/cache/access_log/log_file.h"
#include "tests/cache/node.h"

namespace kvloft {
namespace {

std::string LogAt(const Node& node, size_t level) {
  return LogFile::Read(node.FileOf(level, ""), kGiB);
}

// Nobody waits long for a drive's log, so this waits until it has caught up with the pool's.
void RebootNode(Node& node) {
  node.Drain();
  ASSERT_TRUE(Eventually([&] { return LogAt(node, 1) == LogAt(node, 0); }));
  node.RestartWithEmptyPool();
}

// Fills 64 chunks. The prompt that is written first is the longest, and is used last.
void UseTheOldestPromptLast(Node& node) {
  Rank engine(node);
  for (int prompt = 0; prompt <= 12; ++prompt) {
    engine.Store(Prompt(prompt, prompt == 0 ? 16 : 4));
    node.Drain();
  }
  ASSERT_EQ(engine.Restore(Prompt(0, 16)), 16U);
}

// Stores 16 new chunks, and returns what is left of the prompt that was written first.
uint32_t OldestPromptAfterNewOnes(Node& node) {
  Rank engine(node);
  for (int prompt = 100; prompt < 104; ++prompt) {
    engine.Store(Prompt(prompt, 4));
    node.Drain();
  }
  return engine.Restore(Prompt(0, 16));
}

TEST(Restart, KeepsTheOrderOfUseUnderEachPolicy) {
  for (const Policy policy : {Policy::kAdaptive, Policy::kLru, Policy::kArc}) {
    Node node(64, {}, policy);
    UseTheOldestPromptLast(node);
    node.Restart();
    node.Restart();
    EXPECT_EQ(OldestPromptAfterNewOnes(node), 16U);
  }
}

TEST(Restart, ADriveKeepsItsOrderThroughARebootAfterAPurge) {
  Node node(32, {64});
  ASSERT_OK(node.cache->Purge({}, [] { return false; }));
  UseTheOldestPromptLast(node);
  RebootNode(node);
  RebootNode(node);
  EXPECT_EQ(OldestPromptAfterNewOnes(node), 16U);
}

TEST(Restart, WithADamagedLogTheOldestWritesGoFirstAndTheirTailsBeforeTheirHeads) {
  Node node(64);
  UseTheOldestPromptLast(node);
  node.Stop();
  std::ofstream(node.FileOf(0, kAccessLogName)) << "all that is left of a log";
  node.Start();
  Rank engine(node);
  engine.Store(Prompt(100, 4));
  EXPECT_EQ(engine.Restore(Prompt(0, 16)), 12U);
  EXPECT_OK(LogHeader::Parse(LogAt(node, 0)));
}

TEST(Restart, KeepsTheOrderOfUseOfAPoolThatWasDeletedUnderIt) {
  Node node(64);
  UseTheOldestPromptLast(node);
  node.Drain();
  const std::string log = LogAt(node, 0);
  std::filesystem::remove_all(node.FileOf(0, ""));
  ASSERT_TRUE(Eventually([&] {
    node.clock.Advance(absl::Seconds(1));
    node.cache->Tick();
    return LogAt(node, 0) == log;
  }));
  node.Restart();
  EXPECT_EQ(OldestPromptAfterNewOnes(node), 16U);
}

// Six conversations take turns among prompts that never return, which defeats LRU. Returns the hits
// of the requests from `begin` to `end`.
uint32_t ServeTurnsAmongJunk(Node& node, int begin, int end) {
  Rank engine(node);
  uint32_t hits = 0;
  for (int request = begin; request < end; ++request) {
    const auto keys = request % 3 == 0 ? Prompt(request / 3 % 6, 4) : Prompt(100 + request, 3);
    const uint32_t hit = engine.Restore(keys);
    if (hit < keys.size()) engine.Store(keys, hit);
    node.Drain();
    hits += hit;
  }
  return hits;
}

std::vector<double> PoolCurve(const Node& node) {
  std::vector<double> hit_rates;
  for (const CurvePoint& point : node.TierAt(0).curve) hit_rates.push_back(point.hit_rate);
  return hit_rates;
}

TEST(Restart, KeepsTheForecastAndTheCurve) {
  Node node(36);
  ServeTurnsAmongJunk(node, 0, 216);
  const uint32_t hits_before = ServeTurnsAmongJunk(node, 216, 270);
  ASSERT_EQ(hits_before, 18U * 4);
  const std::vector<double> curve = PoolCurve(node);
  ASSERT_GT(curve.back(), 0.3);
  node.Restart();
  EXPECT_THAT(PoolCurve(node), testing::Pointwise(testing::DoubleNear(1e-9), curve));
  EXPECT_EQ(ServeTurnsAmongJunk(node, 270, 324), hits_before);
}

TEST(Restart, APurgeTakesItsKeysOutOfEveryLog) {
  Node node(32, {64});
  const std::string secret_key(Prompt(1, 4)[3].view());
  const std::string other_key(Prompt(2, 4)[3].view());
  Rank secret(node, PlainModel("secret"));
  Rank other(node);
  secret.Store(Prompt(1, 4));
  other.Store(Prompt(2, 4));
  const auto logged = [&](size_t level, const std::string& key) {
    return LogAt(node, level).find(key) != std::string::npos;
  };
  ASSERT_TRUE(Eventually([&] { return logged(0, secret_key) && logged(1, secret_key); }));
  ASSERT_OK(node.cache->Purge({.name = TagOf("secret")}, [] { return false; }));
  EXPECT_FALSE(logged(0, secret_key));
  EXPECT_TRUE(logged(0, other_key));
  EXPECT_TRUE(Eventually([&] { return !logged(1, secret_key) && logged(1, other_key); }));
}

double AllowedChunks(const Node& node) {
  return *node.TierAt(1).write_allowance_bytes / static_cast<double>(kChunkBytes);
}

// The budget is a chunk an hour.
void StartWithABudget(Node& node) {
  node.options.tiers = {{.admit_all = true, .write_budget_bytes = 24 * kChunkBytes}};
  node.options.tiers.resize(node.disk_chunks.size());
  node.Restart();
}

TEST(Restart, KeepsTheDebtAndTheSavingsOfAWriteBudgetWhateverTheClockSays) {
  Node node(32, {64});
  StartWithABudget(node);
  Rank(node).Store(Prompt(1, 10));
  node.Drain();
  ASSERT_NEAR(AllowedChunks(node), -10, 0.1);
  node.Stop();
  node.clock.Advance(absl::Hours(1000));
  node.Start();
  EXPECT_NEAR(AllowedChunks(node), -10, 0.1);
  RebootNode(node);
  EXPECT_NEAR(AllowedChunks(node), -10, 0.1);

  node.clock.Advance(absl::Hours(14));
  node.Restart();
  EXPECT_NEAR(AllowedChunks(node), 4, 0.1);
  node.options.tiers[0].write_budget_bytes = 4 * kChunkBytes;
  node.Restart();
  EXPECT_NEAR(AllowedChunks(node), 1, 0.1);
}

TEST(Restart, AnAllowanceThatOnlyGrowsChangesTheLogOnceAMinute) {
  Node node(32, {64});
  StartWithABudget(node);
  node.Drain();
  const std::string before = LogAt(node, 0);
  node.clock.Advance(absl::Seconds(20));
  node.Drain();
  EXPECT_TRUE(LogAt(node, 0) == before);
  node.clock.Advance(absl::Minutes(1));
  node.Drain();
  EXPECT_FALSE(LogAt(node, 0) == before);
}

TEST(Restart, AfterARebootTheNewestDrivesLogCounts) {
  Node node(32, {64, 64});
  StartWithABudget(node);
  node.Drain();
  const std::string stale = LogAt(node, 1);
  Rank(node).Store(Prompt(1, 10));
  node.Drain();
  node.Stop();
  const std::string path = node.FileOf(1, kAccessLogName);
  std::ofstream(path) << stale;
  std::filesystem::last_write_time(path,
                                   std::filesystem::last_write_time(path) - std::chrono::hours(1));
  node.RestartWithEmptyPool();
  EXPECT_NEAR(AllowedChunks(node), -10, 0.1);
}

TEST(Restart, ADriveThatOpensLateAfterARebootBringsItsDebt) {
  Node node(32, {64});
  StartWithABudget(node);
  Rank(node).Store(Prompt(1, 10));
  node.Drain();
  ASSERT_TRUE(Eventually([&] { return LogAt(node, 1) == LogAt(node, 0); }));
  node.Stop();
  // A folder in the place of the purge ledger makes the drive fail to open.
  const std::string obstacle = node.FileOf(1, "kvloft.purges");
  std::filesystem::create_directory(obstacle);
  node.RestartWithEmptyPool();
  ASSERT_FALSE(node.TierAt(1).state.drives[0].in_service);
  EXPECT_GT(AllowedChunks(node), 0);
  std::filesystem::remove(obstacle);
  EXPECT_TRUE(Eventually([&] {
    node.cache->Tick();
    return AllowedChunks(node) < -9;
  }));
}

}  // namespace
}  // namespace kvloft
