// The pool's zones, and what the kernel is asked for.
#include <linux/filter.h>
#include <linux/mempolicy.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <future>

#include "server/numa/binding.h"
#include "server/numa/drive_node.h"
#include "server/numa/topology.h"
#include "server/tiers/disk/disk_tier.h"
#include "server/tiers/pool/pool.h"
#include "tests/support/chunks.h"
#include "tests/support/testing.h"

namespace kvloft {
namespace {

using testing::ElementsAre;

constexpr uint64_t kZoneBytes = Sockets::kZoneStepBytes;

// Runs `body` on a thread that, like those it starts, is refused `calls` as in a container.
template <typename Body>
void WithForbidden(const std::vector<uint32_t>& calls, Body body) {
  std::vector<sock_filter> filter = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr))};
  for (const uint32_t call : calls) {
    filter.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1));
    filter.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM));
  }
  filter.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW));
  std::async(std::launch::async, [&] {
    const sock_fprog program{static_cast<uint16_t>(filter.size()), filter.data()};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) != 0) {
      GTEST_SKIP() << "the kernel takes no seccomp filter";
    }
    body();
  }).get();
}

// Two sockets that are both the first of this machine.
Sockets TwoSockets() {
  const Socket first = ThisMachine().all().at(0);
  const Socket socket{
      .cpus = {CpusOfThisThread().back()}, .memory_nodes = first.nodes, .memory_bytes = kGiB};
  return Sockets({socket, socket});
}

uint64_t ZoneOf(const Pin& pin, uint64_t zone_pages) {
  return pin.placement().extents.front().first_page / zone_pages;
}

TEST(Zones, AWishHoldsWhileItsZoneHasAHoleAndOtherChunksTakeTurns) {
  FreeSpace space(20, {10, 10, 20});
  EXPECT_THAT(space.Allocate(4, 2), ElementsAre(PageRange{10, 4}));
  EXPECT_THAT(space.Allocate(1), ElementsAre(PageRange{0, 1}));
  EXPECT_THAT(space.Allocate(1), ElementsAre(PageRange{14, 1}));
  EXPECT_THAT(space.Allocate(6, 2), ElementsAre(PageRange{1, 6}));
  EXPECT_THAT(space.Allocate(7, 0), ElementsAre(PageRange{15, 5}, PageRange{7, 2}));
  EXPECT_EQ(space.free_pages(), 1U);
}

TEST(Zones, ARangeFromAnotherDivisionMaySpanTwo) {
  FreeSpace space(20, {10, 20});
  ASSERT_TRUE(space.Take({8, 4}));
  space.Free({8, 4});
  EXPECT_THAT(space.Holes(), ElementsAre(PageRange{0, 20}));
  EXPECT_THAT(space.Allocate(10, 1), ElementsAre(PageRange{10, 10}));
}

TEST(Zones, NearlyAllWishesHoldInAFullArenaThatTwoSocketsFillAlike) {
  constexpr int kChainChunks = 10;
  constexpr int kChunks = 20000;
  Arena arena(2000, {}, [](uint32_t) {}, Policy::kLru, {1000, 2000});
  std::mt19937 random(1);
  int held = 0;
  for (int number = 0; number < kChunks;) {
    const uint32_t zone = random() % 2;
    for (int i = 0; i < kChainChunks; ++i) {
      const Pin pin = arena.Allocate(TestChunk(number++), {}, nullptr, zone);
      ASSERT_TRUE(pin && arena.Publish(pin));
      held += ZoneOf(pin, 1000) == zone;
    }
  }
  RecordProperty("held_percent", 100 * held / kChunks);
  EXPECT_GT(held, kChunks * 0.85);
  EXPECT_GE(arena.Usage().chunks, 1900U);
}

TEST(Zones, WithoutAWishNoRoomIsKeptFree) {
  Arena arena(100, {}, [](uint32_t) {}, Policy::kLru, {50, 100});
  for (int number = 0; number < 300; ++number) arena.Publish(arena.Allocate(TestChunk(number)));
  EXPECT_EQ(arena.Usage().chunks, 100U);
}

void StoreInSecondZoneAndAdoptUndivided() {
  const TempFolder folder("/dev/shm");
  const ChunkInfo chunk = TestChunk(1);
  const std::vector<int> cpus = CpusOfThisThread();
  {
    const auto pool = Must(Pool::Open({folder.path(), 2 * kZoneBytes, {}, TwoSockets()}, {}));
    const Pin pin = pool->arena().Allocate(chunk, {}, nullptr, 1);
    EXPECT_EQ(ZoneOf(pin, kZoneBytes / kPageBytes), 1U);
    ASSERT_OK(pool->EnsureAllocated(pin));
    ASSERT_OK(pool->FaultIn(pool->Pages(pin)[0]));
    Scatter(BytesFor(chunk), pool->Pages(pin));
    pool->Seal(pin, Checksum(chunk, pool->Pages(pin)));
    pool->arena().Publish(pin);
  }
  EXPECT_EQ(CpusOfThisThread(), cpus);
  const auto pool = Must(Pool::Open({folder.path()}, {}));
  const Pin pin = pool->arena().Find(chunk.id);
  ASSERT_TRUE(pin);
  EXPECT_TRUE(Gather(pool->Pages(pin), chunk.size_bytes) == BytesFor(chunk));
}

TEST(Zones, LeaveNoTraceInThePoolsFiles) { StoreInSecondZoneAndAdoptUndivided(); }

TEST(Zones, WorkWhereTheKernelRefusesAllBinding) {
  WithForbidden({SYS_mbind, SYS_get_mempolicy, SYS_sched_setaffinity}, [] {
    const Mapping page = Must(Mapping::Anonymous(kPageBytes));
    EXPECT_FALSE(TakePagesFrom({0}, page.bytes()));
    EXPECT_FALSE(HasMemoryPolicy());
    StoreInSecondZoneAndAdoptUndivided();
  });
}

TEST(Zones, EachHasAMemoryPolicy) {
  const TempFolder folder("/dev/shm");
  const auto pool = Must(Pool::Open({folder.path(), 2 * kZoneBytes, {}, TwoSockets()}, {}));
  for (const std::byte* address : {&pool->memory().front(), &pool->memory().back()}) {
    int mode = MPOL_DEFAULT;
    if (syscall(SYS_get_mempolicy, &mode, nullptr, 0UL, address, uint64_t{MPOL_F_ADDR}) != 0) {
      GTEST_SKIP() << "this kernel or container has no memory policies";
    }
    EXPECT_EQ(mode, MPOL_INTERLEAVE);
  }
}

TEST(OnCpus, MovesTheCallerForAWhileAndItsNewThreadsForGood) {
  const std::vector<int> all = CpusOfThisThread();
  if (all.size() < 2) GTEST_SKIP() << "it needs two CPUs";
  std::promise<void> restored;
  std::future<std::vector<int>> childs;
  {
    const OnCpus last({all.back()});
    EXPECT_THAT(CpusOfThisThread(), ElementsAre(all.back()));
    childs = std::async(std::launch::async, [&] {
      restored.get_future().wait();
      return CpusOfThisThread();
    });
  }
  EXPECT_EQ(CpusOfThisThread(), all);
  restored.set_value();
  EXPECT_THAT(childs.get(), ElementsAre(all.back()));
}

TEST(OnCpus, KeepsADrivesThreadsOnItsSocket) {
  const std::vector<int> all = CpusOfThisThread();
  if (all.size() < 2) GTEST_SKIP() << "it needs two CPUs";
  for (const IoEngine io : {IoEngine::kAuto, IoEngine::kThreads}) {
    const TempFolder folder;
    const Mapping page = Must(Mapping::Anonymous(kPageBytes));
    std::promise<std::vector<int>> cpus;
    DiskOptions options{.paths = {folder.path()}, .size_bytes = kMiB, .io = io};
    options.sockets =
        Sockets({{.cpus = {all.front()}}, {{NodeOfFile(folder.path())}, {all.back()}}});
    options.wrap_device = [&](std::unique_ptr<Device> device) {
      device->Submit({.bytes = page.bytes(),
                      .done = [&](const absl::Status&) { cpus.set_value(CpusOfThisThread()); }});
      return device;
    };
    const auto tier = Must(OpenDiskTier(options));
    EXPECT_THAT(cpus.get_future().get(), ElementsAre(all.back()));
  }
}

}  // namespace
}  // namespace kvloft
