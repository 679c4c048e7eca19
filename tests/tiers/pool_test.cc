#include "server/tiers/pool/pool.h"

#include <fstream>

#include "tests/support/chunks.h"
#include "tests/support/testing.h"

namespace kvloft {
namespace {

constexpr auto kInvalid = absl::StatusCode::kInvalidArgument;

Pin Fill(Pool& pool, const ChunkInfo& chunk) {
  Pin pin = pool.arena().Allocate(chunk);
  EXPECT_OK(pool.EnsureAllocated(pin));
  Scatter(BytesFor(chunk), pool.Pages(pin));
  pool.arena().Publish(pin);
  return pin;
}

TEST(Pool, KeepsSealedChunksAcrossARestartAndOrphansTheOtherPages) {
  const TempFolder folder("/dev/shm");
  const ChunkInfo sealed = TestChunk(1, 5000);
  const ChunkInfo unsealed = TestChunk(2);
  auto pool = Must(Pool::Open({folder.path(), kMiB}));
  {
    const Pin pin = Fill(*pool, sealed);
    pool->Seal(pin, Checksum(sealed, pool->Pages(pin)));
    Fill(*pool, unsealed);
  }
  pool = nullptr;
  pool = Must(Pool::Open({folder.path()}));
  EXPECT_EQ(pool->memory().size(), kMiB);
  const Pin pin = pool->arena().Find(sealed.id);
  ASSERT_TRUE(pin);
  EXPECT_FALSE(pin.trusted());
  EXPECT_TRUE(Gather(pool->Pages(pin), sealed.size_bytes) == BytesFor(sealed));
  EXPECT_FALSE(pool->arena().Contains(unsealed.id));
  EXPECT_THAT(pool->memory().subspan(2 * kPageBytes, kPageBytes), testing::Each(std::byte{0}));
}

TEST(Pool, APoolThatCannotFitIsRefusedWithTheLimitInTheWay) {
  const TempFolder folder("/dev/shm");
  EXPECT_TRUE(Fails(Pool::Open({folder.path(), kGiB << 20}, {}), kInvalid, "file system"));
  EXPECT_TRUE(Fails(Pool::Open({folder.path(), 16 * kMiB}, {.cgroup_bytes = 36 * kMiB}), kInvalid,
                    "cgroup's memory limit is 36 MiB"));
  EXPECT_TRUE(Fails(Pool::Open({folder.path(), 16 * kMiB}, {.available_bytes = 8 * kMiB}), kInvalid,
                    "8 MiB available"));
  EXPECT_TRUE(Fails(Pool::Open({folder.path(), 64}), kInvalid, "give it a unit"));
  EXPECT_EQ(Must(Pool::Open({folder.path()}, {.cgroup_bytes = 48 * kMiB}))->memory().size(),
            4 * kMiB);
}

TEST(MemoryLimits, ALargePoolMustLeaveRoomForItsPageTables) {
  EXPECT_EQ(LargestPoolBytes(640 * kMiB), 512 * kMiB);
  EXPECT_LT(LargestPoolBytes(256 * kGiB), 255 * kGiB);
  EXPECT_EQ(LargestPoolBytes(30 * kMiB), 0U);
}

TEST(MemoryLimits, TakesTheLeastLimitAboveTheProcessInEitherCgroupVersion) {
  const TempFolder root;
  const auto write = [&](const std::string& name, const std::string& text) {
    std::filesystem::create_directories(std::filesystem::path(root / name).parent_path());
    std::ofstream(root / name) << text;
  };
  write("proc/meminfo", "MemTotal: 9 kB\nMemAvailable:   4 kB\n");
  write("proc/self/cgroup", "0::/pod/container\n");
  write("sys/fs/cgroup/pod/container/memory.max", "max\n");
  EXPECT_EQ(MemoryLimits::Read(root.path()).available_bytes, 4096U);
  EXPECT_EQ(MemoryLimits::Read(root.path()).cgroup_bytes, std::nullopt);
  write("sys/fs/cgroup/pod/memory.max", "7000\n");
  EXPECT_EQ(MemoryLimits::Read(root.path()).cgroup_bytes, 7000U);
  write("proc/self/cgroup", "5:cpu:/\n4:memory:/docker/abc\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
  EXPECT_EQ(MemoryLimits::Read(root.path()).cgroup_bytes, 5000U);
}

}  // namespace
}  // namespace kvloft
