#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/fair_limiter.h"
#include "tests/cache/node.h"

namespace kvloft {
namespace {

constexpr absl::StatusCode kExhausted = absl::StatusCode::kResourceExhausted;

NamespaceSpec ModelOf(const std::string& tenant, const std::string& name = "model") {
  NamespaceSpec spec = PlainModel(name);
  spec.tenant = tenant;
  return spec;
}

TEST(FairLimiter, OnePartyGetsTheLimitAndEachFurtherOneHalfAsMuch) {
  FairLimiter shares(64, "things", "wait");
  std::vector<FairLimiter::Permit> claims;
  for (const uint64_t share : {64, 32, 16}) {
    const std::string party = absl::StrCat(share);
    claims.push_back(Must(shares.Take(party, share)));
    EXPECT_TRUE(Fails(shares.Take(party), kExhausted, "the limit of 64 things"));
    EXPECT_EQ(shares.HeldBy(party), share);
  }
  EXPECT_TRUE(Fails(shares.Take("late", UINT64_MAX), kExhausted, "is reached; wait"));
  EXPECT_TRUE(Fails(shares.Take("late", 9), kExhausted, "what others hold"));
  claims.clear();
  EXPECT_TRUE(shares.Take("late", 64).ok());
}

TEST(FairLimiter, ATenantWithEveryLeaseLeavesOthersTheirs) {
  Node node(8);
  Rank greedy(node, ModelOf("greedy"));
  Rank other(node, ModelOf("other"));
  ASSERT_EQ(greedy.Store(Prompt(1, 1)), 1U);
  ASSERT_EQ(other.Store(Prompt(1, 1)), 1U);
  const LookupParams lookup = greedy.LookupOf(Prompt(1, 1));
  for (int i = 0; i < 65536; ++i) ASSERT_TRUE(node.cache->Lookup(lookup).ok());
  EXPECT_TRUE(Fails(node.cache->Lookup(lookup), kExhausted, "limit of 65536 leases"));
  EXPECT_EQ(other.Restore(Prompt(1, 1)), 1U);
  node.cache->Detach(greedy.attachment);
  EXPECT_EQ(Rank(node, ModelOf("greedy")).Restore(Prompt(1, 1)), 1U);
}

TEST(FairLimiter, ATenantsNamespacesPushOutOnlyItsOwn) {
  Node node(8);
  const NamespaceId others = Must(node.cache->OpenNamespace(ModelOf("other")));
  const NamespaceId first = Must(node.cache->OpenNamespace(ModelOf("greedy")));
  for (int i = 0; i < 1024; ++i)
    Must(node.cache->OpenNamespace(ModelOf("greedy", absl::StrCat(i))));
  EXPECT_TRUE(absl::IsNotFound(node.cache->InlineChunkBytes(first, "greedy").status()));
  EXPECT_TRUE(node.cache->InlineChunkBytes(others, "other").ok());
}

TEST(FairLimiter, ATenantWithEveryWaitingStoreLeavesOthersTheirs) {
  Node node(8);
  Rank greedy(node, ModelOf("greedy"), 0, 2);
  Rank other(node, ModelOf("other"), 0, 2);
  const auto first_slice = [](Rank& rank, int id) {
    return rank.Start(rank.StoreOf({}, 0, absl::StrCat(id))).Wait();
  };
  for (int id = 0; id < 4096; ++id) ASSERT_TRUE(first_slice(greedy, id).ok());
  EXPECT_TRUE(Fails(first_slice(greedy, 4096), kExhausted, "limit of 4096 stores"));
  EXPECT_TRUE(first_slice(other, 0).ok());
  for (const Rank* rank : {&greedy, &other}) node.cache->Detach(rank->attachment);
}

}  // namespace
}  // namespace kvloft
