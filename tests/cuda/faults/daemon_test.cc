// The real daemon on other drivers, and on a GPU that stalls or fails.
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "tests/cuda/descriptors/llama.h"
#include "tests/cuda/support/child.h"
#include "tests/cuda/support/pattern.h"
#include "tests/cuda/support/rank.h"
#include "tests/cuda/support/test_driver.h"
#include "tests/support/daemon_process.h"

namespace kvloft {
namespace {

using testing::HasSubstr;

struct Served {
  explicit Served(std::vector<std::string> environment = {}, std::vector<std::string> flags = {})
      : daemon(
            {.memory = "16MiB", .flags = std::move(flags), .environment = std::move(environment)}) {
  }

  bool Idle() const {
    const std::string status = Must(client.StatusJson());
    return status.find("\"transfers_in_flight\":0") != std::string::npos;
  }

  DaemonProcess daemon;
  const client::Client client =
      Must(client::Client::Connect(daemon.address(), {.timeout = absl::Seconds(60)}));
  const client::Cache cache = Must(client.Open("model", kChunkBytes, 32));
};

class GpuDaemon : public StandInTest {
 protected:
  void TearDown() override {
    EXPECT_EQ(counts().late_copies, 0);
    EXPECT_EQ(counts().spins, 0);
  }
};

class DriverVersion : public GpuDaemon, public testing::WithParamInterface<int> {
 protected:
  const Served served_{{absl::StrCat("CUDA_STAND_IN_VERSION=", GetParam())}};
};

TEST_P(DriverVersion, ACrossLayerBlockIsOneDescriptor) {
  Rank rank(cuda_, 0, Shape::CrossLayer());
  EXPECT_TRUE(rank.RoundTrip(served_.cache, Must(rank.Register(served_.cache)), 2, 8));
  EXPECT_EQ(counts().pageable_copies, 0);
  if (GetParam() >= 12080) {
    EXPECT_EQ(counts().batched_copies, 2 * 8 * kBlocksPerChunk);
    EXPECT_EQ(counts().batches, 2);
  } else {
    EXPECT_EQ(counts().batches, 0);
  }
  EXPECT_LE(counts().descriptors(), 2 * 8 * kBlocksPerChunk);
}

TEST_P(DriverVersion, AllLayersOfABlockAreOneStridedDescriptor) {
  Rank rank(cuda_, 0, Shape::PerLayer());
  EXPECT_TRUE(rank.RoundTrip(served_.cache, Must(rank.Register(served_.cache)), 2, 8));
  EXPECT_EQ(counts().handle_opens, 1);
  EXPECT_EQ(counts().strided_copies, 2 * 8 * kBlocksPerChunk);
  EXPECT_EQ(counts().descriptors(), counts().strided_copies);
  EXPECT_EQ(counts().strided_batches, GetParam() >= 12080 ? 2 : 0);
}

TEST_P(DriverVersion, LayersInAllocationsOfTheirOwnComeBackExactly) {
  Rank rank(cuda_, 0, Shape::LayersApart());
  EXPECT_TRUE(rank.RoundTrip(served_.cache, Must(rank.Register(served_.cache)), 2, 8));
}

INSTANTIATE_TEST_SUITE_P(Cuda, DriverVersion, testing::Values(12000, 12080, 13000, 13020),
                         testing::PrintToStringParamName());

TEST_F(GpuDaemon, OneOfEightRanksGetsEachBlockOfLlamaInOneCopyAndSeveralChunksInOneCall) {
  const DaemonProcess daemon({.memory = "64MiB"});
  const auto client =
      Must(client::Client::Connect(daemon.address(), {.timeout = absl::Seconds(60)}));
  const client::Cache cache = Must(client.Open("llama", llama::kChunkBytes, llama::kChunkTokens));
  const std::string chunks = Pattern(1, 2 * llama::kChunkBytes);
  const std::vector<Key> keys = KeysOf(1, 2);
  ASSERT_EQ(Must(cache.Put(
                keys, {chunks.substr(0, llama::kChunkBytes), chunks.substr(llama::kChunkBytes)})),
            2);
  const std::vector<int32_t> blocks = {8, 2, 5, 0, 7, 3, 9, 1};
  for (const llama::Order order :
       {llama::Order::kBHLNC, llama::Order::kBLHNC, llama::Order::kLBHNC}) {
    const llama::Engine engine{order, 8, 10};
    const uint64_t size_bytes = engine.tensor_bytes();
    Rank rank(cuda_, 0, {{size_bytes}, {{0, 0, size_bytes}}, {engine.LayoutOf(5)}});
    const client::Memory memory = Must(rank.Register(cache));
    const int64_t descriptors = counts().descriptors();
    const int64_t calls = counts().batches + counts().strided_batches;
    rank.Expect(chunks, blocks);
    ASSERT_EQ(Must(Must(cache.Lookup(keys)).Load(memory, {blocks}).Wait()), 2);
    EXPECT_TRUE(rank.HoldsWhatIsExpected());
    EXPECT_EQ(counts().descriptors() - descriptors, blocks.size());
    EXPECT_EQ(counts().batches + counts().strided_batches - calls, 1);
  }
}

TEST_F(GpuDaemon, AForcedWayCopiesEveryByteAndNothingIsTimed) {
  constexpr int64_t kBlocks = 2 * 8 * kBlocksPerChunk;
  // The counts are those of plain entries, strided copies, single calls and strided batches.
  using Counted = std::array<int64_t, 4>;
  const auto counted = [] {
    return Counted{counts().batched_copies.exchange(0), counts().strided_copies.exchange(0),
                   counts().single_copies.exchange(0), counts().strided_batches.exchange(0)};
  };
  for (const auto& [way, expected] : {std::pair("batch", Counted{kBlocks * kLayers, 0, 0, 0}),
                                      std::pair("strided-batch", Counted{0, kBlocks, 0, 2}),
                                      std::pair("2d", Counted{0, kBlocks, 0, 0}),
                                      std::pair("single", Counted{0, 0, kBlocks * kLayers, 0})}) {
    const Served served({}, {"--gpu-copy", way});
    Rank rank(cuda_, 0, Shape::PerLayer());
    EXPECT_TRUE(rank.RoundTrip(served.cache, Must(rank.Register(served.cache)), 2, 8));
    EXPECT_EQ(counted(), expected) << way;
    nlohmann::json status = nlohmann::json::parse(Must(served.client.StatusJson()));
    for (const int direction : {0, 1}) {
      EXPECT_EQ(status["gpus"][0]["copies"][direction]["copied_bytes"][way], 8 * kChunkBytes);
    }
  }
  EXPECT_EQ(counts().trial_calls, 0);
}

TEST_F(GpuDaemon, TheStatusShowsTheChoiceAndTheSpeeds) {
  settings().QuirksOf(stand_in::Call::kStridedBatch).extra_row_nanoseconds = 5000;
  settings().QuirksOf(stand_in::Call::kBatch).miscopies = true;
  const Served served;
  Rank rank(cuda_, 0, Shape::PerLayer());
  EXPECT_TRUE(rank.RoundTrip(served.cache, Must(rank.Register(served.cache)), 2, 8));
  EXPECT_THAT(Child({"kvloft", "status", "--address", served.daemon.address()}).ReadUntil('\0'),
              testing::AllOf(
                  HasSubstr("loads of 16 x 4 KiB: 2d at 18.2 GB/s (single 1.7, strided-batch 0.8)"),
                  HasSubstr("stores: 1 MiB by 2d"), HasSubstr("no loads by batch: ")));
}

TEST_F(GpuDaemon, WithoutAUsableDriverItRefusesGpusAndServesHostMemory) {
  const Rank rank(cuda_, 0, Shape::CrossLayer());
  for (const auto& [variable, cause] :
       {std::pair("CUDA_STAND_IN_VERSION=11080", "for CUDA 11.8; upgrade"),
        std::pair("CUDA_VISIBLE_DEVICES=", "CUDA_ERROR_NO_DEVICE")}) {
    const Served served({variable});
    EXPECT_THAT(rank.Register(served.cache).status().ToString(), HasSubstr(cause));
    const client::HostBuffer buffer = Must(served.cache.CreateHostBuffer(1));
    EXPECT_EQ(Must(served.cache.Store(KeysOf(2, 1), buffer, {{0}}).Wait()), 1);
  }
}

TEST_F(GpuDaemon, AGpuIsFoundByUuidAndOnlyItGetsAContext) {
  const Served served({"CUDA_VISIBLE_DEVICES=2,0"});
  Rank rank(cuda_, 2, Shape::CrossLayer());
  EXPECT_TRUE(rank.RoundTrip(served.cache, Must(rank.Register(served.cache)), 2, 4));
  EXPECT_EQ(counts().contexts[0], 0);
  EXPECT_EQ(counts().contexts[2], 2);
  EXPECT_TRUE(Fails(Rank(cuda_, 1, Shape::CrossLayer()).Register(served.cache),
                    absl::StatusCode::kInvalidArgument, "NVIDIA_VISIBLE_DEVICES=all"));
}

TEST_F(GpuDaemon, AKilledEnginesMappingClosesOnceItsCopiesHaveEnded) {
  const Served served;
  Pause pause;
  EngineProcess engine(4 * kMiB, 0, served.daemon.address());
  ASSERT_TRUE(Eventually([] { return counts().descriptors() > 0; }));
  engine.Kill();
  ASSERT_TRUE(Eventually([&] {
    return Must(served.client.StatusJson()).find("\"attachments\":0") != std::string::npos;
  }));
  EXPECT_EQ(counts().open_handles, 1);
  pause.End();
  EXPECT_TRUE(Eventually([] { return counts().open_handles == 0; }));
  EXPECT_TRUE(Eventually([&] { return served.Idle(); }));
}

class RegisteredRank : public GpuDaemon {
 protected:
  client::Transfer Store() { return served_.cache.Store(keys_, memory_, {blocks_}); }
  client::Transfer Load() { return Must(served_.cache.Lookup(keys_)).Load(memory_, {blocks_}); }

  Served served_;
  Rank rank_{cuda_, 0, Shape::CrossLayer()};
  const client::Memory memory_ = Must(rank_.Register(served_.cache));
  const std::vector<Key> keys_ = KeysOf(2, 4);
  const std::vector<int32_t> blocks_ = ScatteredBlocks(4, 0);
};

TEST_F(RegisteredRank, UnregisteringClosesTheMapping) {
  EXPECT_EQ(counts().open_handles, 1);
  ASSERT_OK(memory_.Unregister());
  EXPECT_TRUE(Eventually([] { return counts().open_handles == 0; }));
}

TEST_F(RegisteredRank, AStoreCancelledOnTheStreamPublishesNothing) {
  rank_.Compute(ChunksOf(2, 4), blocks_);
  Pause pause;
  client::Transfer store = Store();
  ASSERT_TRUE(Eventually([] { return counts().batches == 1; }));
  store.Cancel();
  EXPECT_TRUE(absl::IsCancelled(store.Wait().status()));
  rank_.Compute(ChunksOf(3, 4), blocks_);
  pause.End();
  ASSERT_TRUE(Eventually([&] { return served_.Idle(); }));
  EXPECT_EQ(Must(served_.cache.Lookup(keys_)).count(), 0);
  EXPECT_TRUE(rank_.RoundTrip(served_.cache, memory_, 2, 4));
}

TEST_F(RegisteredRank, ALoadCancelledOnTheStreamKeepsItsBlocksUntilTheCopyEnds) {
  ASSERT_EQ(Must(Store().Wait()), 4);
  Pause pause;
  client::Transfer load = Load();
  ASSERT_TRUE(Eventually([] { return counts().batches == 2; }));
  load.Cancel();
  EXPECT_FALSE(load.WaitUntilBlocksFree(absl::Milliseconds(100)));
  pause.End();
  ASSERT_TRUE(load.WaitUntilBlocksFree(absl::Seconds(20)));
  rank_.Compute(ChunksOf(3, 4), blocks_);
  ASSERT_TRUE(Eventually([&] { return served_.Idle(); }));
  EXPECT_TRUE(rank_.HoldsWhatIsExpected());
}

TEST_F(RegisteredRank, ADeletedPoolMovesToNewFilesOnlyOnceTheGpuHasLetGoOfItsPages) {
  const auto status_has = [&](const std::string& text) {
    return Eventually(
        [&] { return Must(served_.client.StatusJson()).find(text) != std::string::npos; });
  };
  const std::string chunks = ChunksOf(2, 4);
  rank_.Compute(chunks, blocks_);
  ASSERT_EQ(Must(Store().Wait()), 4);
  ASSERT_OK(served_.client.Drain());
  Pause pause;
  client::Transfer load = Load();
  ASSERT_TRUE(Eventually([] { return counts().batches == 2; }));
  std::filesystem::remove_all(served_.daemon.pool_path());
  ASSERT_TRUE(status_has("copies do not end"));
  pause.End();
  EXPECT_EQ(Must(load.Wait()), 4);
  ASSERT_TRUE(Eventually([&] {
    return nlohmann::json::parse(Must(served_.client.StatusJson()))["tiers"][0]["healthy"] == true;
  }));
  EXPECT_TRUE(rank_.RoundTrip(served_.cache, memory_, 3, 4));
  EXPECT_EQ(counts().pinned_bytes, 16 * kMiB);
  EXPECT_EQ(counts().pageable_copies, 0);

  served_.daemon.KillAndRestart();
  ASSERT_TRUE(Eventually([&] { return served_.cache.Lookup(keys_).ok(); }));
  rank_.Forget();
  rank_.Expect(chunks, blocks_);
  EXPECT_EQ(Must(Load().Wait()), 4);
  EXPECT_TRUE(rank_.HoldsWhatIsExpected());
}

TEST_F(RegisteredRank, AStickyErrorFailsTransfersUntilARestartThatKeepsTheCache) {
  rank_.Compute(ChunksOf(2, 4), blocks_);
  ASSERT_EQ(Must(Store().Wait()), 4);
  ASSERT_OK(served_.client.Drain());
  settings().fault = CUDA_ERROR_ILLEGAL_ADDRESS;
  client::Transfer load = Load();
  EXPECT_EQ(Must(load.Wait()), 0);
  EXPECT_EQ(load.reason(), "copy_failed");
  EXPECT_THAT(Must(served_.client.StatusJson()), HasSubstr("CUDA_ERROR_ILLEGAL_ADDRESS"));
  EXPECT_EQ(Must(served_.cache.Store(KeysOf(3, 4), memory_, {blocks_}).Wait()), 0);
  EXPECT_EQ(Must(served_.cache.Lookup(KeysOf(3, 4))).count(), 0);
  EXPECT_THAT(served_.daemon.Log(), HasSubstr("restart kvloft"));

  served_.daemon.KillAndRestart();
  ASSERT_TRUE(Eventually([&] { return served_.cache.Lookup(keys_).ok(); }));
  rank_.Forget();
  rank_.Expect(ChunksOf(2, 4), blocks_);
  EXPECT_EQ(Must(Load().Wait()), 4);
  EXPECT_TRUE(rank_.HoldsWhatIsExpected());
}

}  // namespace
}  // namespace kvloft
