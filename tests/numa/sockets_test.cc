// Placement on synthetic hwloc topologies.
#include "server/numa/sockets.h"

#include <hwloc.h>

#include "server/numa/topology.h"
#include "tests/support/testing.h"

namespace kvloft {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

constexpr char kTwoSockets[] = "pack:2 [numa(memory=64GB)] core:2 pu:1";
constexpr char kSubNuma[] = "pack:2 group:2 [numa(memory=32GB)] core:2 pu:1";
constexpr std::array kFourAndFour = {0, 0, 0, 0, 1, 1, 1, 1};

class Machine {
 public:
  explicit Machine(const char* description) {
    hwloc_topology_init(&topology_);
    hwloc_topology_set_flags(topology_, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED);
    EXPECT_EQ(hwloc_topology_set_synthetic(topology_, description), 0);
    EXPECT_EQ(hwloc_topology_load(topology_), 0);
  }
  ~Machine() { hwloc_topology_destroy(topology_); }

  // As a cgroup's cpuset.cpus and cpuset.mems.
  Machine& Allow(const char* cpu_list, const char* node_list) {
    hwloc_bitmap_t cpus = hwloc_bitmap_alloc();
    hwloc_bitmap_t nodes = hwloc_bitmap_alloc();
    hwloc_bitmap_list_sscanf(cpus, cpu_list);
    hwloc_bitmap_list_sscanf(nodes, node_list);
    EXPECT_EQ(hwloc_topology_allow(topology_, cpus, nodes, HWLOC_ALLOW_FLAG_CUSTOM), 0);
    hwloc_bitmap_free(cpus);
    hwloc_bitmap_free(nodes);
    return *this;
  }
  Machine& SetMemory(unsigned node, uint64_t size_bytes) {
    hwloc_get_numanode_obj_by_os_index(topology_, node)->attr->numanode.local_memory = size_bytes;
    return *this;
  }
  Sockets sockets() const { return SocketsOf(topology_); }

 private:
  hwloc_topology_t topology_ = nullptr;
};

TEST(Sockets, OneSocketOrOneNodeHasNoWishes) {
  for (const char* description :
       {"pack:1 [numa(memory=1GB)] core:4 pu:2", "pack:1 group:4 [numa(memory=1GB)] pu:2",
        "[numa(memory=1GB)] pack:2 core:2 pu:1"}) {
    const Sockets sockets = Machine(description).sockets();
    EXPECT_EQ(sockets.all().size(), 1U) << description;
    EXPECT_THAT(sockets.ZoneEnds(8 * kGiB), IsEmpty());
    EXPECT_THAT(sockets.CpusNear(0), IsEmpty());
    EXPECT_EQ(sockets.ForStore(0, kFourAndFour, 1), std::nullopt);
  }
}

TEST(Sockets, TwoSocketsHalveThePoolAndKeepThreadsBesideTheirDevices) {
  const Sockets sockets = Machine(kTwoSockets).sockets();
  EXPECT_THAT(sockets.ZoneEnds(8 * kGiB + 4096), ElementsAre(4 * kGiB, 8 * kGiB + 4096));
  EXPECT_THAT(sockets.CpusNear(0), ElementsAre(0, 1));
  EXPECT_THAT(sockets.CpusNear(1), ElementsAre(2, 3));
  EXPECT_THAT(sockets.ZoneEnds(127 * kMiB), IsEmpty());
}

TEST(Sockets, AStoreStaysOnItsSocketUnlessItsEngineMustSpanSeveral) {
  const Sockets sockets = Machine(kTwoSockets).sockets();
  EXPECT_EQ(sockets.ForStore(0, kFourAndFour, 1), 0U);
  EXPECT_EQ(sockets.ForStore(1, kFourAndFour, 4), 1U);
  EXPECT_EQ(sockets.ForStore(1, kFourAndFour, 8), std::nullopt);
  EXPECT_EQ(sockets.ForStore(1, {1, 1}, 1), std::nullopt);
}

TEST(Sockets, SubNumaNodesActAsTheirSocket) {
  const Sockets sockets = Machine(kSubNuma).sockets();
  ASSERT_EQ(sockets.all().size(), 2U);
  EXPECT_THAT(sockets.all()[1].memory_nodes, ElementsAre(2, 3));
  EXPECT_THAT(sockets.CpusNear(3), ElementsAre(4, 5, 6, 7));
  EXPECT_EQ(sockets.ForStore(3, {0, 0, 1, 1, 2, 2, 3, 3}, 4), 1U);
}

TEST(Sockets, ACpusetOfOneSocketKeepsEverythingThere) {
  const Sockets sockets = Machine(kTwoSockets).Allow("3", "1").sockets();
  EXPECT_THAT(sockets.ZoneEnds(8 * kGiB + 4096), IsEmpty());
  EXPECT_THAT(sockets.CpusNear(0), IsEmpty());
  EXPECT_THAT(sockets.CpusNear(1), ElementsAre(3));
  EXPECT_EQ(sockets.ForStore(0, kFourAndFour, 1), std::nullopt);
}

TEST(Sockets, ACpusetThatLimitsOnlyCpusOrOnlyMemoryMakesNoZonesEither) {
  for (const auto& [cpus, nodes] : {std::pair("0-1", "0-1"), std::pair("0-3", "0")}) {
    const Sockets sockets = Machine(kTwoSockets).Allow(cpus, nodes).sockets();
    EXPECT_THAT(sockets.ZoneEnds(8 * kGiB), IsEmpty()) << cpus;
    EXPECT_EQ(sockets.ForStore(1, kFourAndFour, 1), std::nullopt) << cpus;
  }
}

TEST(Sockets, ADeviceOnAMemorylessNodeGetsTheMemoryOfItsSocket) {
  const Sockets sockets = Machine(kSubNuma)
                              .SetMemory(0, 6 * kGiB)
                              .SetMemory(1, 6 * kGiB)
                              .SetMemory(2, 0)
                              .SetMemory(3, 4 * kGiB)
                              .sockets();
  EXPECT_THAT(sockets.all()[1].memory_nodes, ElementsAre(3));
  EXPECT_THAT(sockets.ZoneEnds(8 * kGiB), ElementsAre(6 * kGiB, 8 * kGiB));
  EXPECT_EQ(sockets.ForStore(2, {0, 2}, 1), 1U);
}

TEST(Sockets, AMemorylessSocketGetsThreadsButNoZone) {
  const Sockets sockets = Machine("pack:3 [numa(memory=1GB)] pu:2").SetMemory(1, 0).sockets();
  EXPECT_THAT(sockets.ZoneEnds(8 * kGiB), ElementsAre(4 * kGiB, 4 * kGiB, 8 * kGiB));
  EXPECT_THAT(sockets.CpusNear(1), ElementsAre(2, 3));
  EXPECT_EQ(sockets.ForStore(1, {0, 1, 2}, 1), std::nullopt);
  EXPECT_EQ(sockets.ForStore(2, {0, 1, 2}, 1), 2U);
}

TEST(Sockets, ASecondKindOfMemoryIsLeftOut) {
  const Sockets sockets =
      Machine("pack:2 [numa(memory=1GB indexes=0,2,1,3)] [numa(memory=1GB)] pu:2").sockets();
  ASSERT_EQ(sockets.all().size(), 2U);
  EXPECT_THAT(sockets.all()[0].memory_nodes, ElementsAre(0));
  EXPECT_THAT(sockets.all()[1].memory_nodes, ElementsAre(1));
}

TEST(Sockets, ADeviceOfUnknownLocalityIsLeftToTheKernel) {
  const Sockets sockets = Machine(kTwoSockets).sockets();
  for (const int node : {kUnknownNode, 7}) {
    EXPECT_THAT(sockets.CpusNear(node), IsEmpty());
    EXPECT_EQ(sockets.ForStore(node, {node, 0, 1}, 1), std::nullopt);
  }
  EXPECT_THAT(Sockets().ZoneEnds(8 * kGiB), IsEmpty());
}

}  // namespace
}  // namespace kvloft
