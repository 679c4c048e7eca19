// Where the GPU path puts its threads and chunks, and what it does to the pool before pinning it.
#include "server/numa/binding.h"
#include "tests/cuda/support/copier.h"
#include "tests/cuda/support/test_driver.h"

namespace kvloft {
namespace {

using GpuPlacement = StandInTest;

std::shared_ptr<EngineMemory> MapOn(Copier& copier, const EngineProcess& engine,
                                    const CudaDevice& device) {
  return Must(copier.Map({Copier::Region(engine, device, 0, kMiB)}));
}

std::vector<int> CpusThatAnswer(Copier& copier, EngineMemory& memory, Direction direction) {
  std::promise<std::vector<int>> promise;
  auto cpus = promise.get_future();
  memory.Copy(direction, {{0, 0, copier.pool(), kKiB}},
              [promise = std::move(promise)](const absl::Status&) mutable {
                promise.set_value(CpusOfThisThread());
              });
  return cpus.get();
}

TEST_F(GpuPlacement, EachGpusThreadsAndStoresGoToItsSocket) {
  const std::vector<int> cpus = CpusOfThisThread();
  if (cpus.size() < 2) GTEST_SKIP() << "it needs two CPUs";
  Copier copier(Sockets({{{0}, {cpus[0]}, {0}, kGiB}, {{1}, {cpus[1]}, {1}, kGiB}}));
  for (const int gpu : {0, 2}) {
    const uint32_t socket = stand_in::kNumaNodes.at(gpu);
    const EngineProcess engine(kMiB, gpu);
    const auto memory = MapOn(copier, engine, cuda_.devices[gpu]);
    for (const Direction direction : {Direction::kToEngine, Direction::kFromEngine}) {
      EXPECT_THAT(CpusThatAnswer(copier, *memory, direction), testing::ElementsAre(cpus[socket]));
    }
    std::vector<int> checking_cpus;
    memory->checkers()->Post([&] { checking_cpus = CpusOfThisThread(); });
    memory->checkers()->WaitUntilIdle();
    EXPECT_THAT(checking_cpus, testing::ElementsAre(cpus[socket]));
    EXPECT_EQ(memory->SocketForStore(1), socket);
    EXPECT_EQ(memory->SocketForStore(3), std::nullopt);
  }
  EXPECT_EQ(CpusOfThisThread(), cpus);
}

TEST_F(GpuPlacement, ASlabIsPinnedOnlyOnceItHasItsFinalPages) {
  std::atomic<int64_t> faulted_bytes = 0;
  Copier copier({}, [&](Bytes slab) {
    EXPECT_EQ(counts().pinned_bytes, faulted_bytes);
    faulted_bytes += slab.size();
    return absl::OkStatus();
  });
  const EngineProcess engine(kMiB);
  const auto memory = MapOn(copier, engine, cuda_.devices[0]);
  EXPECT_TRUE(Eventually([] { return counts().pinned_bytes == Copier::kPoolBytes; }));
  EXPECT_EQ(faulted_bytes, Copier::kPoolBytes);
}

}  // namespace
}  // namespace kvloft
