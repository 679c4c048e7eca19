#include "tests/cache/marked_chunks.h"

namespace kvloft {
namespace {

class Ttl : public testing::Test {
 protected:
  Ttl() {
    wall_->Advance(absl::Hours(500'000));
    node_.options.wall_clock = wall_;
    node_.options.retention = {.ttl = absl::Hours(1),
                               .tenants = {{.name = "bob", .ttl = absl::Hours(5)}}};
    node_.Restart();
    alice_.Put(keys_);
    node_.Drain();
  }

  void Pass(absl::Duration time) {
    wall_->Advance(time);
    node_.clock.Advance(time);
    node_.cache->Tick();
  }

  bool ErasedSoon(const Marker& client) {
    return Eventually([&] {
      node_.cache->Tick();
      return client.Traces().empty();
    });
  }

  const std::shared_ptr<FakeClock> wall_ = std::make_shared<FakeClock>();
  const std::vector<Key> keys_ = Prompt(1, 4);
  Node node_{16, {16}};
  Marker alice_{node_, "alice", "llama"};
};

TEST_F(Ttl, CountsFromTheFirstStoreThroughUseRestartsAndPromotions) {
  Pass(absl::Minutes(30));
  EXPECT_EQ(alice_.Put(keys_).count, 4U);
  node_.RestartWithEmptyPool();
  Pass(absl::Minutes(30) - absl::Seconds(1));
  EXPECT_EQ(alice_.Get(keys_), 4U);
  wall_->Advance(absl::Seconds(1));  // With no tick, so no scrub has a part in it.
  EXPECT_EQ(alice_.Get(keys_), 0U);
  EXPECT_EQ(node_.Stats().missed_tokens["expired"], 4 * kChunkTokens);
}

TEST_F(Ttl, AnExpiredChunkCanBeStoredAgain) {
  wall_->Advance(absl::Hours(1));
  EXPECT_EQ(alice_.Put(keys_).count, 4U);
  node_.Drain();
  node_.RestartWithEmptyPool();
  Pass(absl::Minutes(59));
  EXPECT_EQ(alice_.Get(keys_), 4U);
}

TEST_F(Ttl, ErasesTheBytesUnaskedAndKeepsToEachTenantsOwn) {
  Marker bob(node_, "bob", "llama");
  bob.Put(keys_);
  node_.Drain();
  Pass(absl::Hours(1));
  EXPECT_TRUE(ErasedSoon(alice_));
  EXPECT_EQ(node_.TierAt(1).state.expired_chunks, 4U);
  EXPECT_EQ(bob.Get(keys_), 4U);
  Pass(absl::Hours(4));
  EXPECT_TRUE(ErasedSoon(bob));
}

TEST_F(Ttl, ALeaseDoesNotOutliveIt) {
  const LookupResult hit = alice_.Lookup(keys_);
  ASSERT_EQ(hit.count, 4U);
  wall_->Advance(absl::Hours(1));
  const TransferResult loaded = alice_.Load(hit);
  EXPECT_EQ(loaded.count, 0U);
  EXPECT_EQ(loaded.reason, "expired");
}

TEST_F(Ttl, ALoadUnderWayStartsNoBatchAfterIt) {
  for (const bool clock_jumps : {false, true}) {
    Rank rank(node_);
    const std::vector<Key> keys = Prompt(clock_jumps ? 7 : 8, 8);
    ASSERT_EQ(rank.Store(keys), 8U);
    node_.Drain();
    rank.copies->Close();
    Pending load = rank.Start(rank.LoadOf(rank.Lookup(keys)));
    wall_->Advance(absl::Hours(1));
    if (clock_jumps) {
      node_.cache->Tick();
    } else {
      node_.clock.Advance(absl::Hours(1));
    }
    rank.copies->Open();
    const TransferResult loaded = Must(load.Wait());
    EXPECT_EQ(loaded.count, 6U);  // Two batches were under way, and a third was ready.
    EXPECT_EQ(loaded.reason, "expired");
  }
}

TEST_F(Ttl, AClockThatIsSetBackLengthensNoLife) {
  Pass(absl::Minutes(40));
  wall_->Advance(-absl::Minutes(30));
  Pass(absl::Minutes(19));
  EXPECT_EQ(alice_.Get(keys_), 4U);
  Pass(absl::Minutes(1));
  EXPECT_EQ(alice_.Get(keys_), 0U);
  alice_.Put(keys_);
  EXPECT_EQ(alice_.Get(keys_), 4U);
}

// The next start has the right time, and so stands for the other daemons.
TEST_F(Ttl, AClockThatWasAheadForAMomentDoesNoHarmOnceItIsRight) {
  for (const absl::Duration step : {absl::Hours(48), -absl::Hours(48)}) {
    wall_->Advance(step);
    Pass(absl::Seconds(2));
  }
  alice_.Put(Prompt(2, 4));
  node_.Drain();
  Pass(absl::Minutes(59));
  node_.Restart();
  EXPECT_EQ(alice_.Get(Prompt(2, 4)), 4U);
  Pass(absl::Minutes(1));
  EXPECT_EQ(alice_.Get(Prompt(2, 4)), 0U);
}

TEST_F(Ttl, AClockThatWasAheadFromTheStartDoesNoHarmOnceItIsRight) {
  wall_->Advance(absl::Hours(48));
  node_.Restart();
  alice_.Put(Prompt(2, 4));
  Pass(absl::Minutes(30));
  wall_->Advance(-absl::Hours(48));
  alice_.Put(Prompt(3, 4));
  node_.Drain();
  Pass(absl::Minutes(29));
  EXPECT_EQ(alice_.Get(Prompt(2, 4)), 4U);
  Pass(absl::Minutes(1));
  EXPECT_EQ(alice_.Get(Prompt(2, 4)), 0U);
  node_.Restart();
  EXPECT_EQ(alice_.Get(Prompt(3, 4)), 4U);
}

TEST_F(Ttl, WhatAWrongClockRulesOutIsAMissAndReturnsWhenTheClockIsCorrected) {
  for (const bool from_the_start : {true, false}) {
    for (const absl::Duration error : {absl::Hours(48), -absl::Hours(48)}) {
      if (!from_the_start) node_.Restart();
      wall_->Advance(error);
      if (from_the_start) node_.Restart();
      EXPECT_EQ(alice_.Get(keys_), 0U);
      Pass(absl::Minutes(2));
      EXPECT_EQ(alice_.Get(keys_), 0U);
      wall_->Advance(-error);
      Pass(absl::Seconds(1));
      EXPECT_EQ(alice_.Get(keys_), 4U) << error << " " << from_the_start;
    }
  }
  EXPECT_EQ(node_.TierAt(1).state.chunks, 4U);
}

TEST_F(Ttl, AWatchThatBeginsUnderAWrongClockIsToldOfTheChunksThatWillReturn) {
  wall_->Advance(absl::Hours(48));
  ASSERT_EQ(alice_.Get(keys_), 0U);
  const auto stream = Must(node_.cache->WatchEvents({.list_held = true}));
  size_t listed = 0;
  for (EventBatch batch; !batch.caught_up;) {
    batch = Must(stream->Next());
    for (const ChunkEvent& event : batch.events) listed += event.keys.size();
  }
  EXPECT_EQ(listed, 2 * keys_.size());  // In the pool and on the drive.
}

TEST_F(Ttl, AChunkThatAWrongClockOnceWithheldIsLaterMissedAsEvicted) {
  wall_->Advance(absl::Hours(48));
  ASSERT_EQ(alice_.Get(keys_), 0U);
  wall_->Advance(-absl::Hours(48));
  for (int prompt = 2; node_.TierAt(1).state.evicted_chunks < 256; ++prompt) {
    alice_.Put(Prompt(prompt, 4));
    node_.Drain();
  }
  ASSERT_EQ(alice_.Get(keys_), 0U);
  EXPECT_EQ(MissedChunks(node_, "expired"), 4U);
  EXPECT_EQ(MissedChunks(node_, "evicted"), 4U);
}

TEST_F(Ttl, AClockThatWasALittleAheadAtTheStartShortensNoLife) {
  Pass(absl::Minutes(5));
  wall_->Advance(absl::Minutes(40));
  node_.Restart();
  Pass(absl::Seconds(2));
  wall_->Advance(-absl::Minutes(40));
  Pass(absl::Seconds(1));
  Pass(absl::Minutes(54));
  EXPECT_EQ(alice_.Get(keys_), 4U);
  Pass(absl::Minutes(1));
  EXPECT_EQ(alice_.Get(keys_), 0U);
}

TEST_F(Ttl, AClockThatIsSetBackLengthensNoLifeOfAnEarlierRun) {
  Pass(absl::Minutes(10));
  node_.Restart();
  Pass(absl::Minutes(30));
  wall_->Advance(-absl::Minutes(20));
  Pass(absl::Minutes(19));
  EXPECT_EQ(alice_.Get(keys_), 4U);
  Pass(absl::Minutes(1));
  EXPECT_EQ(alice_.Get(keys_), 0U);
}

TEST_F(Ttl, WhatANewSettingRulesOutIsErasedOnceTheSettingHasLasted) {
  for (const absl::Duration step : {absl::Hours(24), -absl::Hours(24)}) {
    alice_.Put(keys_);
    node_.Drain();
    wall_->Advance(step);
    node_.Restart();
    EXPECT_EQ(alice_.Get(keys_), 0U);
    Pass(absl::Minutes(6));
    EXPECT_TRUE(ErasedSoon(alice_));
  }
}

}  // namespace
}  // namespace kvloft
