#include <cmath>

#include "tests/client/fixture.h"

namespace kvloft::client {
namespace {

using CostsTest = ClientFixture;

TEST_F(CostsTest, APrefetchTakesNoLeaseAndCarriesTheCostOfPrefill) {
  ASSERT_EQ(Must(StoreChain(cache_, buffer_, keys_).Wait()), 8);
  const PrefillCost prefill{0.5, 0.25, 3, 0.125};
  EXPECT_EQ(Must(cache_.Prefetch(keys_, {.limit = 6, .prefill = prefill})), 6);
  EXPECT_TRUE(StatusBecomes(client_, "lookup_tokens", 0));
  EXPECT_THAT(Must(client_.StatusJson()),
              testing::HasSubstr(R"({"seconds_per_token":0.5,"seconds_per_token_pair":0.25,)"
                                 R"("waiting_requests":3,"busy_share":0.125})"));
}

TEST_F(CostsTest, TheDaemonRefusesACostWithoutSense) {
  for (const PrefillCost& prefill : {PrefillCost{-1}, {0, NAN}, {0, 0, 0, 2}}) {
    EXPECT_TRUE(Fails(cache_.Lookup(keys_, {.prefill = prefill}),
                      absl::StatusCode::kInvalidArgument, "prefill"));
  }
}

TEST_F(CostsTest, AStoreAndAPutCanAskToBeKept) {
  ASSERT_EQ(Must(StoreChain(cache_, buffer_, keys_, {.keep = absl::Minutes(5)}).Wait()), 8);
  EXPECT_TRUE(StatusBecomes(client_, "kept_bytes", 8 * kChunkBytes));
  const std::vector<Key> other = Chain("other", 1);
  ASSERT_EQ(Must(cache_.Put(other, {Content(other[0])}, 0, absl::InfiniteDuration())), 1);
  EXPECT_TRUE(StatusBecomes(client_, "kept_bytes", 9 * kChunkBytes));
}

}  // namespace
}  // namespace kvloft::client
