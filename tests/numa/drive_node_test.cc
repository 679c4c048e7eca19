#include "server/numa/drive_node.h"

#include <sys/sysmacros.h>

#include <fstream>

#include "absl/strings/str_cat.h"
#include "server/numa/sockets.h"
#include "tests/support/testing.h"

namespace kvloft {
namespace {

// A sysfs with a controller on each of two nodes.
class DriveNode : public testing::Test {
 protected:
  DriveNode() {
    for (const int node : {0, 1}) {
      Write(absl::StrCat("pci/", node, "/numa_node"), absl::StrCat(node, "\n"));
      Write(absl::StrCat("pci/", node, "/nvme/nvme", node, "/transport"), "pcie\n");
    }
    Write("pci/0/nvme/nvme0/nvme0n1/size");
    Write("pci/1/nvme/nvme1/nvme1n1/nvme1n1p1/partition");
  }

  std::filesystem::path PathOf(const std::string& name) const {
    std::filesystem::path path = root_ / name;
    std::filesystem::create_directories(path.parent_path());
    return path;
  }
  void Write(const std::string& name, const std::string& text = "1\n") const {
    std::ofstream(PathOf(name)) << text;
  }
  void Link(const std::string& name, const std::string& target) const {
    std::filesystem::create_directory_symlink(root_ / target, PathOf(name));
  }
  int NodeOf(const std::string& device) {
    Link(absl::StrCat("dev/block/259:", ++minor_), device);
    return NodeOfBlockDevice(makedev(259, minor_), root_.path());
  }

  const TempFolder root_;
  int minor_ = 0;
};

TEST_F(DriveNode, IsThatOfThePciDeviceAboveIt) {
  EXPECT_EQ(NodeOf("pci/0/nvme/nvme0/nvme0n1"), 0);
  EXPECT_EQ(NodeOf("pci/1/nvme/nvme1/nvme1n1/nvme1n1p1"), 1);
}

TEST_F(DriveNode, OfAMultipathNamespaceIsThatOfItsController) {
  Write("virtual/nvme-subsys1/nvme1n1/nvme1n1p1/partition");
  Link("virtual/nvme-subsys1/nvme1", "pci/1/nvme/nvme1");
  EXPECT_EQ(NodeOf("virtual/nvme-subsys1/nvme1n1/nvme1n1p1"), 1);
}

TEST_F(DriveNode, OfAVolumeIsKnownOnlyIfAllItsDrivesAgree) {
  Link("virtual/dm-0/slaves/md0", "virtual/md0");
  Link("virtual/md0/slaves/nvme1n1p1", "pci/1/nvme/nvme1/nvme1n1/nvme1n1p1");
  EXPECT_EQ(NodeOf("virtual/dm-0"), 1);
  Link("virtual/md0/slaves/nvme0n1", "pci/0/nvme/nvme0/nvme0n1");
  EXPECT_EQ(NodeOf("virtual/dm-0"), kUnknownNode);
}

TEST_F(DriveNode, IsUnknownWhereSysfsDoesNotSay) {
  Write("pci/2/numa_node", "-1\n");
  Link("virtual/loop0/slaves/loop0", "virtual/loop0");
  for (const char* device : {"pci/2", "virtual/loop0", "missing"}) {
    EXPECT_EQ(NodeOf(device), kUnknownNode) << device;
  }
}

}  // namespace
}  // namespace kvloft
