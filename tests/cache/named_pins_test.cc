// Pins by name, in the real cache on a clock that the test moves.

#include <string>
#include <utility>
#include <vector>

#include "tests/cache/node.h"

namespace kvloft {
namespace {

class NamedPinsTest : public testing::Test {
 protected:
  ~NamedPinsTest() override { Wait(absl::Hours(1)); }

  static PinParams PinOf(const Rank& rank, const std::string& name, std::vector<Key> keys,
                         absl::Duration duration = absl::Seconds(100)) {
    return {.namespace_id = rank.namespace_id,
            .name = name,
            .keys = std::move(keys),
            .duration = duration,
            .tenant = rank.spec.tenant};
  }

  uint64_t Add(const std::string& name, std::vector<Key> keys,
               absl::Duration duration = absl::Seconds(100)) {
    return Must(node_.cache->PinChunks(PinOf(engine_, name, std::move(keys), duration)));
  }

  std::vector<Key> Unpin(const Rank& rank, const std::string& name, bool drop, uint64_t batch = 0) {
    return Must(node_.cache->UnpinChunks({rank.namespace_id, name, drop, batch, rank.spec.tenant}));
  }

  void Wait(absl::Duration time) {
    node_.clock.Advance(time);
    node_.cache->Tick();
  }

  void FloodThePool() {
    for (int i = 0; i < 5; ++i) ASSERT_EQ(engine_.Store(Prompt(++flood_name_, 32)), 32U);
    node_.Drain();
  }

  uint64_t PinnedChunks() const { return node_.TierAt(0).kept_bytes / kChunkBytes; }

  Node node_{128, {}, Policy::kLru};
  Rank engine_{node_};
  int flood_name_ = 1000;
};

TEST_F(NamedPinsTest, ProtectsWhatIsHeldAndWhatArrivesLaterUntilItIsUnpinned) {
  ASSERT_EQ(engine_.Store(Prompt(1, 3)), 3U);
  Add("a", Prompt(1, 6));
  EXPECT_EQ(PinnedChunks(), 3U);
  Wait(absl::Seconds(50));
  ASSERT_EQ(engine_.Store(Prompt(1, 8), 3), 5U);
  FloodThePool();
  EXPECT_EQ(engine_.Restore(Prompt(1, 8)), 6U);

  EXPECT_THAT(Unpin(Rank(node_), "a", /*drop=*/false), testing::IsEmpty());
  EXPECT_EQ(PinnedChunks(), 0U);
  EXPECT_EQ(engine_.Restore(Prompt(1, 8)), 6U);
  ASSERT_TRUE(Eventually([&] { return node_.Quiet(); }));
  FloodThePool();
  EXPECT_EQ(engine_.Restore(Prompt(1, 8)), 0U);
}

TEST_F(NamedPinsTest, AChunkThatArrivesAfterTheUnpinIsNotProtected) {
  Add("a", Prompt(1, 4));
  Unpin(engine_, "a", /*drop=*/false);
  ASSERT_EQ(engine_.Store(Prompt(1, 4)), 4U);
  EXPECT_EQ(PinnedChunks(), 0U);
}

TEST_F(NamedPinsTest, ARefreshAddsKeysAndExtendsTheWholePinButNeverShortensIt) {
  for (const int name : {1, 2}) ASSERT_EQ(engine_.Store(Prompt(name, 4)), 4U);
  Add("a", Prompt(1, 4));
  Add("a", Prompt(2, 4), absl::Seconds(1));
  Wait(absl::Seconds(99));
  EXPECT_EQ(PinnedChunks(), 8U);
  Add("a", {}, absl::Hours(100));
  Wait(absl::Minutes(59));
  EXPECT_EQ(PinnedChunks(), 8U);
  Wait(absl::Minutes(1));
  EXPECT_EQ(PinnedChunks(), 0U);
}

TEST_F(NamedPinsTest, ADropSparesWhatAnotherPinOrAStoreProtects) {
  const std::vector<Key> keys = Prompt(1, 6);
  ASSERT_EQ(engine_.Store(keys), 6U);
  Add("long", keys);
  Add("short", Prompt(1, 4));
  StoreParams kept = engine_.StoreOf(Prompt(1, 2), 2);
  kept.keep = absl::Seconds(100);
  engine_.Start(std::move(kept)).Count();

  EXPECT_THAT(Unpin(engine_, "long", true), testing::UnorderedElementsAre(keys[4], keys[5]));
  EXPECT_EQ(engine_.Restore(keys), 4U);
  EXPECT_THAT(Unpin(engine_, "short", true), testing::UnorderedElementsAre(keys[2], keys[3]));
  EXPECT_EQ(engine_.Restore(keys), 2U);
  EXPECT_EQ(PinnedChunks(), 2U);
  EXPECT_TRUE(Eventually([&] { return node_.TierAt(0).state.used_bytes == 2 * kChunkBytes; }));
}

TEST_F(NamedPinsTest, AnExpiredPinNeitherDropsNorSparesEvenBeforeTheNextTick) {
  for (const int name : {1, 2}) ASSERT_EQ(engine_.Store(Prompt(name, 4)), 4U);
  Add("expired", Prompt(1, 4), absl::Seconds(1));
  Add("expired", Prompt(2, 4), absl::Seconds(1));
  Add("live", Prompt(2, 4));
  node_.clock.Advance(absl::Seconds(1));
  EXPECT_THAT(Unpin(engine_, "live", true), testing::SizeIs(4));
  EXPECT_THAT(Unpin(engine_, "expired", true), testing::IsEmpty());
  EXPECT_EQ(engine_.Restore(Prompt(1, 4)), 4U);
}

TEST_F(NamedPinsTest, ALeasedHitStillLoadsAfterADrop) {
  ASSERT_EQ(engine_.Store(Prompt(1, 4)), 4U);
  Add("a", Prompt(1, 4));
  const LookupResult hit = engine_.Lookup(Prompt(1, 4));
  Unpin(engine_, "a", true);
  EXPECT_EQ(engine_.Lookup(Prompt(1, 4)).count, 0U);
  engine_.Wipe();
  ASSERT_EQ(engine_.Start(engine_.LoadOf(hit)).Count(), 4U);
  EXPECT_TRUE(engine_.Holds(Prompt(1, 4), 3));
}

TEST_F(NamedPinsTest, ADropLeavesTheTiersTheirCopiesAndOutlastsARestart) {
  Node node(64, {64});
  {
    Rank engine(node);
    ASSERT_EQ(engine.Store(Prompt(1, 4)), 4U);
    node.Drain();
    Must(node.cache->PinChunks(PinOf(engine, "a", Prompt(1, 4))));
    EXPECT_EQ(node.TierAt(1).kept_bytes, 4 * kChunkBytes);
    Must(node.cache->UnpinChunks({.namespace_id = engine.namespace_id, .name = "a", .drop = true}));
  }
  node.Restart();
  EXPECT_EQ(node.TierAt(0).state.chunks, 0U);
  EXPECT_EQ(Rank(node).Restore(Prompt(1, 4)), 4U);
}

TEST_F(NamedPinsTest, ANameMeansNothingToAnotherTenantOrNamespace) {
  ASSERT_EQ(engine_.Store(Prompt(1, 4)), 4U);
  Add("a", Prompt(1, 4));
  NamespaceSpec of_tenant = PlainModel();
  of_tenant.tenant = "other";
  for (const NamespaceSpec& spec : {of_tenant, PlainModel("other")}) {
    EXPECT_THAT(Unpin(Rank(node_, spec), "a", true), testing::IsEmpty());
  }
  EXPECT_TRUE(absl::IsNotFound(
      node_.cache->UnpinChunks({engine_.namespace_id, "a", true, 0, "other"}).status()));
  EXPECT_EQ(PinnedChunks(), 4U);
}

TEST_F(NamedPinsTest, AnUnpinAfterTheTicketCancelsThePinUnlessItIsOfTheSameBatch) {
  ASSERT_EQ(engine_.Store(Prompt(1, 4)), 4U);
  const auto pins_after = [&](const std::vector<uint64_t>& batches) {
    Unpin(engine_, "a", false);
    PinParams params = PinOf(engine_, "a", Prompt(1, 4));
    params.ticket = Add("a", {}, absl::ZeroDuration());
    params.batch = 7;
    Unpin(engine_, "another name", false);
    for (const uint64_t batch : batches) Unpin(engine_, "a", false, batch);
    Must(node_.cache->PinChunks(params));
    return PinnedChunks() > 0;
  };
  EXPECT_TRUE(pins_after({}));
  EXPECT_TRUE(pins_after({7, 7}));
  EXPECT_FALSE(pins_after({8}));
  EXPECT_FALSE(pins_after({8, 7, 7}));
}

TEST_F(NamedPinsTest, APurgeEndsIt) {
  ASSERT_EQ(engine_.Store(Prompt(1, 4)), 4U);
  Add("a", Prompt(1, 4));
  ASSERT_TRUE(node_.cache->Purge({}, [] { return false; }).ok());
  ASSERT_EQ(engine_.Store(Prompt(1, 4)), 4U);
  EXPECT_EQ(PinnedChunks(), 0U);
  EXPECT_THAT(Unpin(engine_, "a", true), testing::IsEmpty());
}

TEST_F(NamedPinsTest, OfAWindowOnlyWhatIsHeldOrNearTheEndIsAwaitedAndAllIsDropped) {
  Rank hybrid(node_, {.name = "h", .chunk_tokens = 4, .groups = {{kChunkBytes}, {kChunkBytes, 1}}});
  ASSERT_EQ(hybrid.Store(Prompt(1, 1)), 1U);
  Must(node_.cache->PinChunks(PinOf(hybrid, "a", Prompt(1, 6))));
  ASSERT_EQ(hybrid.Store(Prompt(1, 6)), 6U);
  EXPECT_EQ(PinnedChunks(), 6U + 1 + 2);
  Unpin(hybrid, "a", true);
  EXPECT_EQ(node_.TierAt(0).state.chunks, 0U);
}

TEST_F(NamedPinsTest, APinThatIsRefreshedForHoursForgetsTheKeysThatNeverCame) {
  ASSERT_EQ(engine_.Store(Prompt(1, 2)), 2U);
  Add("a", Prompt(1, 6), absl::Hours(1));
  for (int refresh = 0; refresh < 2; ++refresh) {
    Wait(absl::Minutes(40));
    Add("a", {}, absl::Hours(1));
  }
  EXPECT_THAT(Unpin(engine_, "a", true), testing::UnorderedElementsAreArray(Prompt(1, 2)));
}

TEST_F(NamedPinsTest, ItsRoomAndItsKeysAreBoundedForEachTenant) {
  ASSERT_EQ(engine_.Store(Prompt(1, 32)), 32U);
  Add("room", Prompt(1, 32));
  EXPECT_EQ(PinnedChunks(), 128U / 8);

  // A key counts once for each group.
  NamespaceSpec wide{.name = "w", .chunk_tokens = 4, .groups = std::vector(64, GroupSpec{4096, 1})};
  const auto pin = [&](const std::string& name) {
    return node_.cache
        ->PinChunks({.namespace_id = Must(node_.cache->OpenNamespace(wide)),
                     .name = name,
                     .keys = Prompt(1, 1024),
                     .duration = absl::Seconds(1),
                     .tenant = wide.tenant})
        .status();
  };
  absl::Status status;
  for (int name = 0; name < 8 && status.ok(); ++name) status = pin(std::to_string(name));
  EXPECT_TRUE(absl::IsResourceExhausted(status)) << status;
  wide.tenant = "other";
  EXPECT_TRUE(pin("a").ok());
  wide.tenant = "";
  Wait(absl::Seconds(1));
  EXPECT_TRUE(pin("a").ok());
}

}  // namespace
}  // namespace kvloft
