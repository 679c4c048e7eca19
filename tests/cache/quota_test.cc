#include <random>

#include "tests/cache/marked_chunks.h"

namespace kvloft {
namespace {

using testing::ElementsAre;

// Alice has these quotas, and Bob has none.
void AddTenants(Node& node, std::vector<Quota> quotas = {}) {
  node.options.retention.tenants = {{.name = "alice", .quotas = std::move(quotas)},
                                    {.name = "bob"}};
  node.Restart();
}

// Alice's and then Bob's.
std::vector<uint64_t> ChunksHeld(const Node& node, size_t level) {
  std::vector<uint64_t> chunks;
  for (const TenantUsage& usage : node.TierAt(level).tenants) {
    chunks.push_back(usage.used_bytes / kChunkBytes);
  }
  return chunks;
}

void Flood(Node& node, Marker& client, int first, int prompts) {
  for (int prompt = first; prompt < first + prompts; ++prompt) {
    client.Put(Prompt(prompt, 4));
    node.Drain();
  }
}

TEST(Quota, ATenantAtItsQuotaEvictsItsOwnChunksInEachTier) {
  Node node(32, {64});
  AddTenants(node, {{.percent = 25}, {.tier = "memory", .size_bytes = 12 * kChunkBytes}});
  Marker alice(node, "alice", "llama");
  Marker bob(node, "bob", "llama");
  Flood(node, bob, 0, 4);
  Flood(node, alice, 0, 40);
  EXPECT_THAT(ChunksHeld(node, 0), ElementsAre(12, 16));
  EXPECT_THAT(ChunksHeld(node, 1), ElementsAre(16, 16));
  EXPECT_EQ(node.TierAt(1).tenants[0].quota_bytes, 16 * kChunkBytes);
  EXPECT_EQ(alice.Get(Prompt(39, 4)), 4U);
}

TEST(Quota, WithoutOneATenantFillsTheTierUntilAnotherWantsItsHalf) {
  Node node(32);
  AddTenants(node);
  Marker alice(node, "alice", "llama");
  Marker bob(node, "bob", "llama");
  Flood(node, alice, 0, 20);
  EXPECT_THAT(ChunksHeld(node, 0), ElementsAre(32, 0));
  Flood(node, bob, 0, 2);
  Flood(node, alice, 20, 20);
  EXPECT_THAT(ChunksHeld(node, 0), ElementsAre(24, 8));
  Flood(node, bob, 2, 20);
  EXPECT_THAT(ChunksHeld(node, 0), ElementsAre(16, 16));
}

TEST(Quota, ALoweredOneIsReachedByAndBy) {
  Node node(32);
  Marker alice(node, "alice", "llama");
  Flood(node, alice, 0, 8);
  AddTenants(node, {{.percent = 25}});
  Flood(node, alice, 8, 1);
  EXPECT_THAT(ChunksHeld(node, 0), ElementsAre(28, 0));
  Flood(node, alice, 9, 8);
  EXPECT_THAT(ChunksHeld(node, 0), ElementsAre(8, 0));
}

TEST(Quota, ATenantCannotLeaseTheOthersOutOfThePool) {
  Node node(32);
  AddTenants(node);
  Marker alice(node, "alice", "llama");
  Marker bob(node, "bob", "llama");
  Flood(node, alice, 0, 8);
  std::vector<LookupResult> hits;
  uint32_t leased = 0;
  for (int prompt = 0; prompt < 8; ++prompt) {
    leased += hits.emplace_back(alice.Lookup(Prompt(prompt, 4))).count;
  }
  EXPECT_EQ(leased, 16U);
  EXPECT_EQ(node.Stats().missed_tokens["over_quota"], 16 * kChunkTokens);
  EXPECT_EQ(alice.Put(Prompt(9, 4)).reason, "over_quota");
  EXPECT_EQ(bob.Put(Prompt(1, 8)).count, 8U);
  for (const LookupResult& hit : hits) EXPECT_EQ(alice.Load(hit).count, hit.count);
}

TEST(Quota, PromotionsFlushNobodyAndALongPrefixStreamsThroughASmallQuota) {
  Node node(32, {512});
  Marker alice(node, "alice", "llama");
  Marker bob(node, "bob", "llama");
  for (int prompt = 0; prompt < 8; ++prompt) {
    alice.Put(Prompt(prompt, 24));
    node.Drain();
  }
  node.RestartWithEmptyPool();
  AddTenants(node, {{.tier = "memory", .size_bytes = 2 * kChunkBytes}});
  Flood(node, bob, 0, 7);
  for (int prompt = 0; prompt < 8; ++prompt) EXPECT_EQ(alice.Get(Prompt(prompt, 24)), 24U);
  EXPECT_THAT(ChunksHeld(node, 0), ElementsAre(testing::Le(2), 28));

  node.RestartWithEmptyPool();
  AddTenants(node);
  Flood(node, bob, 10, 4);
  for (int round = 0; round < 24; ++round) EXPECT_EQ(alice.Get(Prompt(round / 3, 24)), 24U);
  EXPECT_EQ(ChunksHeld(node, 0)[1], 16U);
}

// Of conversations that fit in 45% of the pool, beside a client that stores ten times as much and
// reads each prompt back twice, so that no policy can tell it for a scan.
double HitRateBeside(const std::string& flooding_tenant, Policy policy) {
  Node node(256, {}, policy);
  AddTenants(node);
  Marker bob(node, "bob", "llama");
  Marker flood(node, flooding_tenant, "qwen");
  std::mt19937 random(1);
  std::vector<int> turns(14);
  double asked = 0;
  double hits = 0;
  for (int request = 0; request < 200; ++request) {
    const size_t user = random() % turns.size();
    const int turn = turns[user]++;
    const auto keys = Prompt(static_cast<int>(100 * user) + turn / 6, 3 + turn % 6);
    asked += static_cast<double>(keys.size());
    hits += bob.Get(keys);
    bob.Put(keys);
    if (flooding_tenant.empty()) continue;
    const auto junk = Prompt(request, 48);
    flood.Put(junk);
    flood.Get(junk);
    flood.Get(junk);
  }
  return hits / asked;
}

class Flooding : public testing::TestWithParam<Policy> {};

TEST_P(Flooding, CostsAnotherTenantUnderFivePointsOfHitRate) {
  const double alone = HitRateBeside("", GetParam());
  EXPECT_GT(alone, 0.7);
  EXPECT_GT(HitRateBeside("alice", GetParam()), alone - 0.05);
  EXPECT_LT(HitRateBeside("bob", GetParam()), alone - 0.05) << "the flood is too weak to matter";
}

INSTANTIATE_TEST_SUITE_P(, Flooding, testing::Values(Policy::kLru, Policy::kAdaptive));

}  // namespace
}  // namespace kvloft
