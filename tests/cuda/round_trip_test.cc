// This process is the engine, and the daemon is the real binary.
#include <fstream>
#include <sstream>

#include "tests/cuda/support/child.h"
#include "tests/cuda/support/pattern.h"
#include "tests/cuda/support/rank.h"
#include "tests/cuda/support/test_driver.h"
#include "tests/support/daemon_process.h"

namespace kvloft {
namespace {

using testing::HasSubstr;
using testing::Not;

class GpuRoundTrip : public CudaTest {
 protected:
  DaemonProcess daemon_{{.memory = "16MiB", .disk = "128MiB"}};
  const client::Client client_ =
      Must(client::Client::Connect(daemon_.address(), {.timeout = absl::Seconds(60)}));
  const client::Cache cache_ = Must(client_.Open("model", kChunkBytes, 32));
};

TEST_F(GpuRoundTrip, CrossLayerBlocksComeBackExactly) {
  Rank rank(cuda_, 0, Shape::CrossLayer());
  const client::Memory memory = Must(rank.Register(cache_));
  EXPECT_TRUE(rank.RoundTrip(cache_, memory, 2, 20));
  EXPECT_THAT(Must(client_.StatusJson()), HasSubstr("cuda-ipc"));
}

TEST_F(GpuRoundTrip, PerLayerBlocksComeBackExactly) {
  Rank rank(cuda_, 0, Shape::PerLayer());
  EXPECT_TRUE(rank.RoundTrip(cache_, Must(rank.Register(cache_)), 2, 20));
}

TEST_F(GpuRoundTrip, LayersInAllocationsOfTheirOwnComeBackExactly) {
  Rank rank(cuda_, 0, Shape::LayersApart());
  EXPECT_TRUE(rank.RoundTrip(cache_, Must(rank.Register(cache_)), 2, 20));
}

// The second group is a recurrent state, kept in a tensor that the ranks split in halves.
Shape HybridShape(uint32_t rank, uint32_t ranks, uint64_t state_bytes) {
  Shape shape = Shape::PerLayer(rank, ranks);
  const uint64_t share_bytes = state_bytes / ranks;
  const client::Piece state{.region = kLayers,
                            .block_stride_bytes = share_bytes,
                            .size_bytes = share_bytes,
                            .part_offset_bytes = rank * share_bytes};
  shape.allocation_sizes.push_back(kBlockCount * share_bytes);
  shape.regions.push_back({1, 0, kBlockCount * share_bytes});
  shape.layouts.push_back({1, kBlockCount, {state}});
  return shape;
}

TEST_F(GpuRoundTrip, TwoRanksStoreTwoGroupsThatAnyParallelismLoads) {
  constexpr uint64_t kStateBytes = 64 * kKiB;
  const client::Cache cache = Must(client_.Open(
      {.name = "hybrid", .chunk_tokens = 32, .groups = {{kChunkBytes, 0}, {kStateBytes, 1}}}));
  const int last_gpu = static_cast<int>(cuda_.devices.size()) - 1;
  std::array ranks = {Rank(cuda_, 0, HybridShape(0, 2, kStateBytes)),
                      Rank(cuda_, last_gpu, HybridShape(1, 2, kStateBytes)),
                      Rank(cuda_, 0, HybridShape(0, 1, kStateBytes))};
  const std::vector<Key> keys = KeysOf(2, 3);
  const std::array bytes = {ChunksOf(2, 3), Pattern(3, 3 * kStateBytes)};
  const client::Blocks from = {ScatteredBlocks(3, 5), {-1, -1, 9}};
  const client::Blocks to = {ScatteredBlocks(3, 40), {-1, -1, 31}};

  for (Rank* rank : {&ranks[0], &ranks[1]}) {
    for (const size_t group : {0, 1}) rank->Compute(bytes[group], from[group], group);
    EXPECT_EQ(Must(cache.Lookup(keys)).count(), 0);
    const client::Memory memory = Must(rank->Register(cache));
    ASSERT_OK(cache.Store(keys, memory, from, {.slices = 2, .store_id = "one"}).Wait());
  }
  const client::Hit hit = Must(cache.Lookup(keys, {.readers = 3}));
  ASSERT_EQ(hit.count(), 3);
  for (Rank& rank : ranks) {
    rank.Forget();
    for (const size_t group : {0, 1}) rank.Expect(bytes[group], to[group], group);
    EXPECT_EQ(Must(cache.Load(*hit.lease(), Must(rank.Register(cache)), to).Wait()), 3);
    EXPECT_TRUE(rank.HoldsWhatIsExpected());
  }
}

TEST_F(GpuRoundTrip, ChunksThatLeftThePoolComeBackFromDisk) {
  Rank rank(cuda_, 0, Shape::PerLayer());
  const client::Memory memory = Must(rank.Register(cache_));
  const std::vector<int32_t> blocks = ScatteredBlocks(32, 0);
  for (uint64_t seed = 2; seed < 10; ++seed) {  // Twice the pool.
    rank.Compute(ChunksOf(seed, 32), blocks);
    ASSERT_EQ(Must(cache_.Store(KeysOf(seed, 32), memory, {blocks}).Wait()), 32);
    ASSERT_OK(client_.Drain());
  }
  for (uint64_t seed = 2; seed < 10; ++seed) {
    rank.Expect(ChunksOf(seed, 32), blocks);
    ASSERT_EQ(Must(Must(cache_.Lookup(KeysOf(seed, 32))).Load(memory, {blocks}).Wait()), 32);
    EXPECT_TRUE(rank.HoldsWhatIsExpected());
  }
}

TEST_F(GpuRoundTrip, ARegistrationWorksAgainAfterTheDaemonIsKilled) {
  Rank rank(cuda_, 0, Shape::CrossLayer());
  const client::Memory memory = Must(rank.Register(cache_));
  ASSERT_TRUE(rank.RoundTrip(cache_, memory, 2, 4));
  ASSERT_OK(client_.Drain());
  daemon_.KillAndRestart();
  ASSERT_TRUE(Eventually([&] { return cache_.Lookup(KeysOf(2, 4)).ok(); }));
  const std::vector<int32_t> blocks = ScatteredBlocks(4, 1);
  rank.Expect(ChunksOf(2, 4), blocks);
  EXPECT_EQ(Must(Must(cache_.Lookup(KeysOf(2, 4))).Load(memory, {blocks}).Wait()), 4);
  EXPECT_TRUE(rank.HoldsWhatIsExpected());
}

TEST_F(GpuRoundTrip, BadOffsetsAndUnknownGpusAreRefusedAndServingGoesOn) {
  Rank rank(cuda_, 0, Shape::CrossLayer());
  const auto refused = [&](const client::CudaRegion& region, const std::string& text) {
    return Fails(cache_.Register({region}, Shape::CrossLayer().layouts),
                 absl::StatusCode::kInvalidArgument, text);
  };
  const auto good = std::get<client::CudaRegion>(rank.regions()[0]);
  client::CudaRegion bad = good;
  bad.offset_bytes = 4 * kMiB;
  EXPECT_TRUE(refused(bad, "do not fit its allocation"));
  bad = good;
  bad.size_bytes -= 1;
  EXPECT_TRUE(refused(bad, "region"));
  bad = good;
  bad.gpu_uuid.fill('\x11');
  EXPECT_TRUE(refused(bad, "GPU-11111111-1111-1111-1111-111111111111 is not visible"));
  EXPECT_TRUE(rank.RoundTrip(cache_, Must(rank.Register(cache_)), 2, 4));
}

TEST_F(GpuRoundTrip, AKilledEnginesGpuMemoryIsFreed) {
  constexpr uint64_t kEngineBytes = 256 * kMiB;
  const auto context = Allocate(kMiB);
  const auto free_bytes = [&] {
    size_t free = 0;
    size_t total = 0;
    EXPECT_EQ(cuda_.mem_get_info(&free, &total), CUDA_SUCCESS);
    return free;
  };
  // The first engine makes the daemon create its context, which stays.
  const EngineProcess survivor(2 * kMiB, 0, daemon_.address());
  const size_t before = free_bytes();
  EngineProcess engine(kEngineBytes, 0, daemon_.address());
  EXPECT_LE(free_bytes(), before - kEngineBytes);
  engine.Kill();
  EXPECT_TRUE(Eventually([&] { return free_bytes() > before - kEngineBytes / 2; }));
}

TEST_F(GpuRoundTrip, TheDriverIsLoadedOnlyForAGpuClient) {
  const auto libraries = [&] {
    const std::ifstream maps("/proc/" + std::to_string(daemon_.pid()) + "/maps");
    return (std::ostringstream() << maps.rdbuf()).str();
  };
  const client::HostBuffer buffer = Must(cache_.CreateHostBuffer(1));
  ASSERT_EQ(Must(cache_.Store(KeysOf(2, 1), buffer, {{0}}).Wait()), 1);
  EXPECT_THAT(libraries(), Not(HasSubstr("libcuda.so")));
  const Rank rank(cuda_, 0, Shape::CrossLayer());
  ASSERT_OK(rank.Register(cache_));
  EXPECT_THAT(libraries(), HasSubstr("libcuda.so"));
}

TEST_F(GpuRoundTrip, TheDaemonStopsCleanlyWhileGpuMemoryIsRegistered) {
  Rank rank(cuda_, 0, Shape::CrossLayer());
  const client::Memory memory = Must(rank.Register(cache_));
  ASSERT_TRUE(rank.RoundTrip(cache_, memory, 2, 4));
  EXPECT_EQ(daemon_.Terminate(), 0);
}

}  // namespace
}  // namespace kvloft
