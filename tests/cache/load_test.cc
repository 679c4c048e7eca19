// Lookups, leases and loads, with promotion and damaged tiers.

#include <array>
#include <deque>
#include <fstream>

#include "tests/cache/node.h"

namespace kvloft {
namespace {

namespace fs = std::filesystem;

// In parts, so that it may be longer than the pool.
void StoreToDisk(Node& node, int conversation, uint32_t length) {
  Rank engine(node);
  for (uint32_t end = 1; end <= length; ++end) {
    ASSERT_EQ(engine.Store(Prompt(conversation, end), end - 1), 1U);
    node.Drain();
  }
}

// Chunks that went into an empty tier one by one lie in that order.
void FlipBit(const Node& node, size_t level, uint32_t chunk) {
  std::fstream file(node.FileOf(level, "kvloft.data"));
  const std::streamoff at = chunk * kChunkBytes + 77;
  const int byte = file.seekg(at).get();
  file.seekp(at).put(static_cast<char>(byte ^ 1));
}

// A load whose client follows it on the fence page.
Pending StartFollowed(Rank& engine, const LookupResult& hit) {
  LoadParams params = engine.LoadOf(hit);
  params.progress_timeout = absl::Seconds(10);
  return engine.Start(params);
}

NamespaceSpec WindowAndFull() {
  return {
      .name = "hybrid", .chunk_tokens = kChunkTokens, .groups = {{kChunkBytes, 2}, {kChunkBytes}}};
}

TEST(Load, OnePromptComesFromSeveralTiersAndEachTokenCountsOnce) {
  Node node(4, {6, 16});
  StoreToDisk(node, 1, 9);
  node.RestartWithEmptyPool();
  Rank engine(node);
  ASSERT_EQ(engine.Restore(Prompt(1, 2)), 2U);
  ASSERT_EQ(engine.Restore(Prompt(1, 12)), 9U);
  CacheStats stats = node.Stats();
  EXPECT_EQ(stats.tiers[0].hit_tokens, 2 * kChunkTokens);
  EXPECT_EQ(stats.tiers[1].hit_tokens, (2 + 4) * kChunkTokens);
  EXPECT_EQ(stats.tiers[2].hit_tokens, 3 * kChunkTokens);
  EXPECT_EQ(stats.lookup_tokens, 14 * kChunkTokens);
  EXPECT_EQ(stats.missed_tokens["never_seen"], 3 * kChunkTokens);
  EXPECT_EQ(stats.namespaces[0].hit_tokens, 11 * kChunkTokens);
}

TEST(Load, AMissTouchesNoStorageAndAPrefetchTakesNoLease) {
  Node node(16, {16});
  StoreToDisk(node, 1, 4);
  node.RestartWithEmptyPool();
  Rank engine(node);
  EXPECT_FALSE(engine.Lookup(Prompt(2, 4)).lease);
  EXPECT_EQ(node.gates[0].reads.arrivals, 0);
  LookupParams prefetch = engine.LookupOf(Prompt(1, 4));
  prefetch.readers = 0;
  prefetch.limit = 3;
  EXPECT_FALSE(Must(node.cache->Lookup(prefetch)).lease);
  EXPECT_TRUE(Eventually([&] { return node.Quiet() && node.TierAt(0).state.chunks == 3; }));
  EXPECT_EQ(node.Stats().lookup_tokens, 4 * kChunkTokens);
}

TEST(Load, ConcurrentLoadsShareOneRead) {
  Node node(64, {16});
  StoreToDisk(node, 1, 4);
  node.RestartWithEmptyPool();
  Rank first(node);
  Rank second(node);
  node.gates[0].reads.Close();
  Pending a = first.Start(first.LoadOf(first.Lookup(Prompt(1, 4))));
  Pending b = second.Start(second.LoadOf(second.Lookup(Prompt(1, 4))));
  node.gates[0].reads.Open();
  EXPECT_EQ(a.Count() + b.Count(), 8U);
  EXPECT_EQ(node.gates[0].reads.arrivals, 4);
}

TEST(Load, ASmallOneTakesItsTurnAmongLargeOnes) {
  constexpr int kLarge = 4;
  Node node(16, {100});  // The tier is asked for 4 chunks at a time, and so is each load's window.
  for (int prompt = 0; prompt <= kLarge; ++prompt)
    StoreToDisk(node, prompt, prompt < kLarge ? 12 : 1);
  node.RestartWithEmptyPool();
  Gate& reads = node.gates[0].reads;
  reads.Close();
  std::deque<Rank> engines;
  std::vector<Pending> loads;
  for (int prompt = 0; prompt <= kLarge; ++prompt) {
    Rank& engine = engines.emplace_back(node);
    loads.push_back(engine.Start(engine.LoadOf(engine.Lookup(Prompt(prompt, 12)))));
  }
  // It is the 8th: after the 4 under way and one of each other load. In order of arrival, the 17th.
  for (int read = 0; read < 12; ++read) {
    ASSERT_TRUE(Eventually([&] { return reads.held() == 4; }));
    reads.Release(0);
  }
  EXPECT_TRUE(Eventually([&] { return loads.back().done(); }));
  reads.Open();
  for (int prompt = 0; prompt <= kLarge; ++prompt) {
    EXPECT_EQ(loads[prompt].Count(), prompt < kLarge ? 12U : 1U);
  }
}

TEST(Load, ALongOneIsNotStarvedByAStreamOfSmallOnes) {
  constexpr int kSmall = 60;
  constexpr int kAhead = 8;
  Node node(16, {100});
  for (int prompt = 0; prompt <= kSmall; ++prompt) StoreToDisk(node, prompt, prompt > 0 ? 1 : 3);
  node.RestartWithEmptyPool();
  Gate& reads = node.gates[0].reads;
  reads.Close();
  std::deque<Rank> engines;
  std::deque<Pending> loads;
  const auto start = [&](int prompt) -> Pending& {
    Rank& engine = engines.emplace_back(node);
    return loads.emplace_back(engine.Start(engine.LoadOf(engine.Lookup(Prompt(prompt, 3)))));
  };
  for (int prompt = 1; prompt <= kAhead; ++prompt) start(prompt);
  Pending& long_load = start(0);
  for (int prompt = kAhead + 1; prompt <= kSmall; ++prompt) {
    start(prompt);
    ASSERT_TRUE(Eventually([&] { return reads.held() == 4; }));
    reads.Release(0);
  }
  EXPECT_TRUE(Eventually([&] { return long_load.done(); }));
  reads.Open();
  for (Pending& load : loads) EXPECT_EQ(load.Count(), &load == &long_load ? 3U : 1U);
}

TEST(Load, InAFullPoolOfThreeChunksOneIsReadWhileAnotherIsCopied) {
  Node node(3, {16});
  StoreToDisk(node, 1, 4);
  Rank engine(node);
  ASSERT_EQ(engine.Store(Prompt(2, 3)), 3U);
  node.Drain();
  engine.copies->Close();
  Pending load = engine.Start(engine.LoadOf(engine.Lookup(Prompt(1, 4))));
  EXPECT_TRUE(Eventually([&] { return node.gates[0].reads.arrivals == 2; }));
  engine.copies->Open();
  EXPECT_EQ(load.Count(), 4U);
}

TEST(Load, AFailureHalfWayReportsExactlyTheChunksBeforeItAndAStoreMendsIt) {
  Node node(16, {16});
  StoreToDisk(node, 1, 8);
  node.RestartWithEmptyPool();
  FlipBit(node, 1, 5);
  Rank engine(node);
  EXPECT_EQ(engine.Restore(Prompt(1, 8)), 5U);
  EXPECT_EQ(node.TierAt(1).checksum_failures, 1U);
  EXPECT_EQ(node.Stats().hit_tokens, 5 * kChunkTokens);
  EXPECT_EQ(node.Stats().missed_tokens["damaged"], 3 * kChunkTokens);
  EXPECT_EQ(engine.Store(Prompt(1, 8)), 8U);
  EXPECT_EQ(engine.Restore(Prompt(1, 8)), 8U);
}

TEST(Load, ADamagedChunkComesFromTheNextTierThatHasItWhole) {
  Node node(16, {16, 16});
  StoreToDisk(node, 1, 4);
  node.Stop();
  FlipBit(node, 0, 1), FlipBit(node, 0, 2), FlipBit(node, 1, 2);
  node.Start();
  EXPECT_EQ(Rank(node).Restore(Prompt(1, 4)), 4U);
  EXPECT_EQ(node.TierAt(0).checksum_failures, 2U);
  EXPECT_EQ(node.TierAt(1).checksum_failures, 1U);
  EXPECT_EQ(node.TierAt(2).read_bytes, kChunkBytes);
}

TEST(Load, FilesThatWereTruncatedZeroedOrSwappedGiveCountedMisses) {
  using Damage = std::function<void(const std::string& file, const std::string& foreign)>;
  const Damage truncate = [](const std::string& file, auto&) { fs::resize_file(file, 10); };
  const Damage zero = [](const std::string& file, auto&) {
    const auto size_bytes = fs::file_size(file);
    fs::resize_file(file, 0), fs::resize_file(file, size_bytes);
  };
  const Damage swap = [](const std::string& file, const std::string& foreign) {
    fs::copy_file(foreign, file, fs::copy_options::overwrite_existing);
  };
  Node other(8, {8});
  StoreToDisk(other, 2, 4);
  for (const Damage& damage : {truncate, zero, swap}) {
    for (const char* name : {"kvloft.data", "kvloft.table"}) {
      Node node(8, {8});
      StoreToDisk(node, 1, 4);
      node.Stop();
      for (const size_t level : {0, 1}) damage(node.FileOf(level, name), other.FileOf(level, name));
      node.Start();
      Rank engine(node);
      EXPECT_EQ(engine.Restore(Prompt(1, 4)) + engine.Restore(Prompt(2, 4)), 0U);
      EXPECT_GT(node.TierAt(0).checksum_failures, 0U);
      EXPECT_GT(node.TierAt(1).checksum_failures, 0U);
      ASSERT_TRUE(Eventually([&] { return node.Quiet(); }));
      EXPECT_EQ(engine.Store(Prompt(3, 4)), 4U);
      EXPECT_EQ(engine.Restore(Prompt(3, 4)), 4U);
    }
  }
}

TEST(Load, OneStoreMendsAChainThatIsDamagedFarBeyondWhatTheLoadRead) {
  for (const bool with_disk : {false, true}) {
    Node node(64, std::vector<uint64_t>(with_disk, 64));
    StoreToDisk(node, 1, 60);
    node.Stop();
    for (uint32_t chunk = 0; chunk < 60; ++chunk) {
      for (size_t level = 0; level <= size_t{with_disk}; ++level) FlipBit(node, level, chunk);
    }
    node.Start();
    Rank engine(node);
    EXPECT_EQ(engine.Restore(Prompt(1, 60)), 0U);
    ASSERT_TRUE(Eventually([&] { return node.Quiet(); }));
    EXPECT_EQ(engine.Store(Prompt(1, 60)), 60U);
    EXPECT_EQ(engine.Restore(Prompt(1, 60)), 60U);
  }
}

TEST(Load, DamageThatReadAheadMetFirstIsStillReportedAsDamage) {
  Node node(16, {16});
  StoreToDisk(node, 1, 2);
  node.RestartWithEmptyPool();
  FlipBit(node, 1, 0);
  Rank engine(node);
  const LookupResult hit = engine.Lookup(Prompt(1, 2));
  ASSERT_TRUE(Eventually([&] { return node.TierAt(1).state.chunks == 1; }));
  EXPECT_EQ(Must(engine.Start(engine.LoadOf(hit)).Wait()).reason, "damaged");
}

TEST(Load, PrefetchedChunksLoadedOnceDoNotFlushThePool) {
  Node node(16, {128});
  for (int conversation = 0; conversation < 8; ++conversation) StoreToDisk(node, conversation, 4);
  StoreToDisk(node, 98, 8);
  StoreToDisk(node, 99, 8);
  Rank engine(node);
  for (int conversation = 0; conversation < 8; ++conversation) {
    LookupParams prefetch = engine.LookupOf(Prompt(conversation, 4));
    prefetch.readers = 0;
    ASSERT_OK(node.cache->Lookup(prefetch));
    ASSERT_TRUE(Eventually([&] { return node.Quiet(); }));
    ASSERT_EQ(engine.Restore(Prompt(conversation, 4)), 4U);
  }
  EXPECT_EQ(engine.Restore(Prompt(99, 8)), 8U);
  EXPECT_EQ(node.TierAt(1).hit_tokens, 0U);
}

TEST(Load, SeveralGroupsFailWhole) {
  Node node(16);
  const NamespaceSpec spec{
      .name = "two", .chunk_tokens = 1, .groups = {{kChunkBytes}, {kChunkBytes}}};
  ASSERT_EQ(Rank(node, spec).Store(Prompt(1, 4)), 4U);
  node.Stop();
  FlipBit(node, 0, 7);
  node.Start();
  Rank engine(node, spec);
  EXPECT_EQ(engine.Restore(Prompt(1, 4)), 0U);
  EXPECT_EQ(engine.Restore(Prompt(1, 4)), 3U);
}

TEST(Load, WhenOneRankFailsNoTokenCountsAsAHit) {
  Node node(16);
  ASSERT_EQ(Rank(node).Store(Prompt(1, 4)), 4U);
  Rank first(node, PlainModel(), 0, 2);
  Rank second(node, PlainModel(), 1, 2);
  const LookupResult hit = first.Lookup(Prompt(1, 4));
  second.copies->failing = true;
  EXPECT_EQ(first.Start(first.LoadOf(hit)).Count(), 4U);
  EXPECT_EQ(second.Start(second.LoadOf(hit)).Count(), 0U);
  EXPECT_EQ(node.Stats().hit_tokens, 0U);
  EXPECT_EQ(node.Stats().missed_tokens["copy_failed"], 4 * kChunkTokens);
}

TEST(Load, NothingLandsAfterACancelThatSawNoClaim) {
  Node node(16, {16});
  StoreToDisk(node, 1, 4);
  node.RestartWithEmptyPool();
  Rank engine(node);
  node.gates[0].reads.Close();
  Pending load = engine.Start(engine.LoadOf(engine.Lookup(Prompt(1, 4))));
  load.fence->Cancel();
  ASSERT_FALSE(load.fence->claimed());
  node.gates[0].reads.Open();
  EXPECT_EQ(Must(load.Wait()).reason, "cancelled");
  EXPECT_TRUE(engine.Untouched());
}

TEST(Load, AClaimAndTheMappingLastUntilTheCopiesEndEvenIfTheEngineIsGone) {
  Node node(16);
  Rank engine(node);
  ASSERT_EQ(engine.Store(Prompt(1, 8)), 8U);
  engine.Lookup(Prompt(1, 2));
  engine.copies->Close();
  Pending load = engine.Start(engine.LoadOf(engine.Lookup(Prompt(1, 8))));
  load.fence->Cancel();
  node.cache->Detach(engine.attachment);
  EXPECT_EQ(node.Stats().leases, 0U);
  EXPECT_TRUE(load.fence->claimed());
  EXPECT_FALSE(load.done() || engine.mapping.expired());
  engine.copies->Open();
  EXPECT_EQ(load.Count(), 4U);
  EXPECT_FALSE(load.fence->claimed());
  EXPECT_TRUE(engine.mapping.expired());
}

TEST(Load, AHungDiskCostsOnlyItsOwnChunksAndOnlyTheDeadline) {
  Node node(16, {16});
  StoreToDisk(node, 1, 6);
  node.RestartWithEmptyPool();
  Rank engine(node);
  ASSERT_EQ(engine.Restore(Prompt(1, 2)), 2U);
  node.gates[0].reads.Close();
  LoadParams params = engine.LoadOf(engine.Lookup(Prompt(1, 6)));
  params.timeout = absl::Seconds(1);
  Pending load = engine.Start(params);
  EXPECT_EQ(Rank(node).Restore(Prompt(1, 2)), 2U);
  node.clock.Advance(absl::Seconds(1));
  node.cache->Tick();
  const TransferResult result = Must(load.Wait());
  EXPECT_EQ(result.count, 2U);
  EXPECT_EQ(result.reason, "deadline");
  node.gates[0].reads.Open();
}

TEST(Load, AFollowedOneGoesOnWhileAnyChunkArrivesAndEndsWhenNoneDoes) {
  Node node(16, {16});
  StoreToDisk(node, 1, 4);
  node.RestartWithEmptyPool();
  Rank engine(node);
  Gate& reads = node.gates[0].reads;
  reads.Close();
  Pending load = StartFollowed(engine, engine.Lookup(Prompt(1, 4)));
  ASSERT_TRUE(Eventually([&] { return reads.held() == 4; }));
  // The chunks arrive in the order 1, 0, 2. The first of these adds nothing to the leading ones.
  const std::array<size_t, 3> releases = {1, 0, 0};
  const std::array<uint64_t, 3> arrived = {0, 2, 3};
  for (size_t step = 0; step < releases.size(); ++step) {
    node.clock.Advance(absl::Seconds(9));
    node.cache->Tick();
    ASSERT_FALSE(load.done());
    reads.Release(releases[step]);
    ASSERT_TRUE(Eventually([&] { return load.progress->batches() == step + 1; }));
    EXPECT_EQ(load.progress->arrived_chunks(), arrived[step]);
  }
  node.clock.Advance(absl::Seconds(10));
  node.cache->Tick();
  const TransferResult result = Must(load.Wait());
  EXPECT_EQ(result.count, 3U);
  EXPECT_EQ(result.reason, "deadline");
  reads.Open();
}

TEST(Load, AFollowedOneOfSeveralGroupsDeliversAndCountsWhatPrecedesAFailure) {
  Node node(16);
  ASSERT_EQ(Rank(node, WindowAndFull()).Store(Prompt(1, 6)), 6U);
  node.Stop();
  FlipBit(node, 0, 2 * 3 + 1);
  node.Start();
  Rank engine(node, WindowAndFull());
  Pending load = StartFollowed(engine, engine.Lookup(Prompt(1, 6)));
  EXPECT_EQ(load.Count(), 0U);
  EXPECT_EQ(load.progress->arrived_chunks(), 3U);
  for (uint32_t position = 0; position < 3; ++position) {
    EXPECT_TRUE(engine.Holds(Prompt(1, 6), position, 1));
  }
  EXPECT_EQ(node.Stats().hit_tokens, 3 * kChunkTokens);
  EXPECT_EQ(MissedChunks(node, "damaged"), 3U);
}

TEST(Load, WhatLandsAfterACancelIsNeitherReportedNorCountedAsAHit) {
  Node node(16);
  Rank engine(node);
  ASSERT_EQ(engine.Store(Prompt(1, 4)), 4U);
  engine.copies->Close();
  Pending load = StartFollowed(engine, engine.Lookup(Prompt(1, 4)));
  engine.copies->Release(0);
  ASSERT_TRUE(Eventually([&] { return load.progress->arrived_chunks() == 2; }));
  load.fence->Cancel();
  engine.copies->Open();
  EXPECT_EQ(load.Count(), 2U);
  EXPECT_EQ(load.progress->arrived_chunks(), 2U);
  EXPECT_EQ(node.Stats().hit_tokens, 2 * kChunkTokens);
  EXPECT_EQ(MissedChunks(node, "cancelled"), 2U);
}

TEST(Load, APositionOfSeveralGroupsComesFromItsSlowestSource) {
  Node node(16, {16});
  ASSERT_EQ(Rank(node, WindowAndFull()).Store(Prompt(1, 6)), 6U);
  node.Drain();
  node.RestartWithEmptyPool();
  Rank engine(node, WindowAndFull());
  // This brings the window's chunks 1 and 2 into the pool, and the other group's 0 to 2.
  ASSERT_EQ(engine.Restore(Prompt(1, 3)), 3U);
  const LookupResult hit = engine.Lookup(Prompt(1, 2));
  EXPECT_EQ(hit.sources.memory, 1U);
  EXPECT_EQ(hit.sources.disk, 1U);
  node.cache->Release(*hit.lease);
}

TEST(Load, APrefixLargerThanThePoolHitsInFullAgainAndAgain) {
  for (const uint64_t pool_chunks : {1, 8}) {
    Node node(pool_chunks, {128});
    StoreToDisk(node, 1, 100);
    Rank engine(node);
    for (int round = 0; round < 3; ++round) EXPECT_EQ(engine.Restore(Prompt(1, 100)), 100U);
  }
}

TEST(Load, EndsEvenWhenLeasesFillThePool) {
  Node node(4, {64});
  StoreToDisk(node, 1, 20);
  StoreToDisk(node, 2, 4);
  Rank engine(node);
  const LookupResult hog = engine.Lookup(Prompt(2, 4));
  ASSERT_EQ(node.TierAt(0).state.pinned_bytes, 4 * kChunkBytes);
  EXPECT_EQ(engine.Restore(Prompt(1, 20)), 20U);
  node.cache->Release(*hog.lease);
}

TEST(Load, AFloodOfPromotionsAllEndAndLeaveTheHotPrefixInThePool) {
  Node node(32, {1024});
  for (int conversation = 0; conversation < 12; ++conversation) StoreToDisk(node, conversation, 48);
  StoreToDisk(node, 98, 16);  // The colder half of the pool, which no lookup below warms up.
  StoreToDisk(node, 99, 16);
  std::deque<Rank> engines;
  std::vector<Pending> loads;
  for (int conversation = 0; conversation < 12; ++conversation) {
    Rank& engine = engines.emplace_back(node);
    loads.push_back(engine.Start(engine.LoadOf(engine.Lookup(Prompt(conversation, 48)))));
  }
  for (int conversation = 0; conversation < 12; ++conversation) {
    ASSERT_EQ(loads[conversation].Count(), 48U);
    for (uint32_t position = 0; position < 48; ++position) {
      ASSERT_TRUE(engines[conversation].Holds(Prompt(conversation, 48), position));
    }
  }
  const uint64_t from_disk = node.TierAt(1).hit_tokens;
  EXPECT_EQ(Rank(node).Restore(Prompt(99, 16)), 16U);
  EXPECT_EQ(node.TierAt(1).hit_tokens, from_disk);
}

TEST(Load, ARestartWithOtherSizesServesTheHeadThatFits) {
  Node node(16, {16});
  StoreToDisk(node, 2, 8);
  StoreToDisk(node, 1, 8);
  node.pool_chunks = 4, node.disk_chunks = {10};
  node.Restart();
  EXPECT_EQ(Rank(node).Restore(Prompt(1, 8)), 5U);
  EXPECT_EQ(node.TierAt(0).hit_tokens, 2 * kChunkTokens);
  node.pool_chunks = 64, node.disk_chunks = {64};
  node.Restart();
  EXPECT_EQ(Rank(node).Restore(Prompt(2, 8)), 5U);
}

TEST(Lease, ARequestAskedAboutManyTimesHoldsOneLeaseAndCountsOnce) {
  Node node(16);
  Rank engine(node);
  ASSERT_EQ(engine.Store(Prompt(1, 4)), 4U);
  LookupParams params = engine.LookupOf(Prompt(1, 6));
  params.request_id = "r";
  LookupResult hit;
  for (int i = 0; i < 5; ++i) hit = Must(node.cache->Lookup(params));
  EXPECT_EQ(node.Stats().leases, 1U);
  EXPECT_EQ(node.Stats().hit_tokens, 0U);
  ASSERT_EQ(engine.Start(engine.LoadOf(hit)).Count(), 4U);
  CacheStats stats = node.Stats();
  EXPECT_EQ(stats.lookup_tokens, 6 * kChunkTokens);
  EXPECT_EQ(stats.hit_tokens, 4 * kChunkTokens);
  EXPECT_EQ(stats.missed_tokens["never_seen"], 2 * kChunkTokens);
  EXPECT_EQ(stats.missed_tokens["not_loaded"], 0U);
}

TEST(Lease, ARequestThatIsReleasedManyTimesIsMissedOnce) {
  Node node(16);
  Rank engine(node);
  ASSERT_EQ(engine.Store(Prompt(1, 4)), 4U);
  LookupParams params = engine.LookupOf(Prompt(1, 4));
  params.request_id = "r";
  for (int i = 0; i < 5; ++i) node.cache->Release(*Must(node.cache->Lookup(params)).lease);
  EXPECT_EQ(node.Stats().missed_tokens["not_loaded"], 4 * kChunkTokens);
}

TEST(Load, AChunkThatWasDiscardedAsDamagedIsNotTakenForEvictedLater) {
  Node node(16, {16});
  StoreToDisk(node, 1, 2);
  node.RestartWithEmptyPool();
  FlipBit(node, 1, 0);
  Rank engine(node);
  ASSERT_EQ(engine.Restore(Prompt(1, 2)), 0U);
  ASSERT_TRUE(Eventually([&] { return node.Quiet(); }));
  ASSERT_EQ(engine.Restore(Prompt(1, 2)), 0U);
  EXPECT_EQ(node.Stats().missed_tokens.at("damaged"), 4 * kChunkTokens);
  EXPECT_EQ(node.Stats().missed_tokens.at("evicted"), 0U);
}

TEST(Lease, APartThatWasLoadedAndThenEvictedIsNotTakenForDamaged) {
  Node node(4);
  Rank engine(node);
  ASSERT_EQ(engine.Store(Prompt(1, 4)), 4U);
  const LookupResult hit = engine.Lookup(Prompt(1, 4));
  ASSERT_EQ(engine.Start(engine.LoadOf({2, hit.lease})).Count(), 2U);
  ASSERT_EQ(engine.Store(Prompt(2, 2)), 2U);
  EXPECT_EQ(Must(engine.Start(engine.LoadOf({2, hit.lease})).Wait()).reason, "evicted");
  node.cache->Release(*hit.lease);
}

TEST(Lease, OneThatIsReleasedOrExpiresCountsAsNotLoaded) {
  Node node(16);
  Rank engine(node);
  ASSERT_EQ(engine.Store(Prompt(1, 4)), 4U);
  node.cache->Release(*engine.Lookup(Prompt(1, 4)).lease);
  const LookupResult forgotten = engine.Lookup(Prompt(1, 4));
  node.clock.Advance(absl::Seconds(59));
  node.cache->Tick();
  EXPECT_EQ(node.Stats().leases, 1U);
  node.clock.Advance(absl::Hours(1));
  node.cache->Tick();
  EXPECT_EQ(Must(engine.Start(engine.LoadOf(forgotten)).Wait()).reason, "lease_ended");
  EXPECT_EQ(node.Stats().missed_tokens["not_loaded"], 8 * kChunkTokens);
  EXPECT_EQ(engine.Restore(Prompt(1, 4)), 4U);  // Idleness does not end an attachment.
}

TEST(Lease, DoesNotExpireUnderALongLoadThatAnotherPartFollows) {
  Node node(16);
  Rank engine(node);
  ASSERT_EQ(engine.Store(Prompt(1, 4)), 4U);
  const LookupResult hit = engine.Lookup(Prompt(1, 4));
  engine.copies->Close();
  Pending first = engine.Start(engine.LoadOf({2, hit.lease}));
  node.clock.Advance(absl::Hours(1));
  node.cache->Tick();
  engine.copies->Open();
  EXPECT_EQ(first.Count(), 2U);
  node.cache->Tick();
  EXPECT_EQ(engine.Start(engine.LoadOf(hit, 2)).Count(), 2U);
}

TEST(Lease, OneThatCountsNoMissesStillCountsALoadThatFails) {
  Node node(16);
  Rank engine(node);
  ASSERT_EQ(engine.Store(Prompt(1, 4)), 4U);
  LookupParams params = engine.LookupOf(Prompt(1, 6));
  params.counts_misses = false;
  engine.copies->failing = true;
  EXPECT_EQ(engine.Start(engine.LoadOf(Must(node.cache->Lookup(params)))).Count(), 0U);
  EXPECT_EQ(node.Stats().lookup_tokens, 4 * kChunkTokens);
  EXPECT_EQ(MissedChunks(node, "copy_failed"), 4U);
}

TEST(Lease, MayBeLoadedInPartsButOnlyWithinItsHitAndNamespace) {
  constexpr auto kInvalid = absl::StatusCode::kInvalidArgument;
  Node node(16);
  Rank engine(node);
  Rank stranger(node, PlainModel("other"));
  ASSERT_EQ(engine.Store(Prompt(1, 6)), 6U);
  const LookupResult hit = engine.Lookup(Prompt(1, 6), 1);
  EXPECT_TRUE(Fails(engine.Start(engine.LoadOf(hit, 0)).Wait(), kInvalid, "the hit is 1 to 6"));
  EXPECT_TRUE(Fails(engine.Start(engine.LoadOf({7, hit.lease}, 1)).Wait(), kInvalid, "1 to 7"));
  EXPECT_TRUE(Fails(stranger.Start(stranger.LoadOf(hit, 1)).Wait(), kInvalid, "namespaces"));
  LoadParams negative = engine.LoadOf(hit, 1);
  negative.transfer.blocks[0][2] = negative.transfer.blocks[0][3] = -1;
  EXPECT_TRUE(Fails(engine.Start(negative).Wait(), kInvalid, "needs chunk 2"));
  EXPECT_EQ(engine.Start(engine.LoadOf(hit, 4)).Count(), 2U);
  EXPECT_EQ(engine.Start(engine.LoadOf({4, hit.lease}, 1)).Count(), 3U);
  EXPECT_EQ(node.Stats().leases, 0U);
}

// The files were written by format version 1 and must open in every later one.
TEST(Format, TheGoldenArenaIsServedAsAPoolAndAsADisk) {
  for (const size_t level : {0, 1}) {
    Node node(8, {8});
    node.Stop();
    fs::copy(KVLOFT_SOURCE_DIR "/tests/cache/golden/v1", node.FileOf(level, ""),
             fs::copy_options::overwrite_existing | fs::copy_options::recursive);
    node.Start();
    NamespaceSpec spec = PlainModel("golden", 5000);
    spec.fingerprint["dtype"] = "bfloat16";
    EXPECT_EQ(Rank(node, spec).Restore(Prompt(1, 2)), 2U);
    EXPECT_EQ(node.TierAt(level).hit_tokens, 2 * kChunkTokens);
  }
}

}  // namespace
}  // namespace kvloft
