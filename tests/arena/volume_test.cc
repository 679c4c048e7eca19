#include "server/core/volume.h"

#include "tests/support/testing.h"

namespace kvloft {
namespace {

TEST(Volume, TheBareMountPointLiesBeneathItsVolumeAndAReplacementDoesNot) {
  const Volume drive{1, "/mnt/a", "/kv"};
  EXPECT_TRUE((Volume{2, "", "/mnt/a/kv"}).LiesBeneath(drive));
  EXPECT_FALSE((Volume{3, "/mnt/a", "/kv"}).LiesBeneath(drive));
  EXPECT_FALSE(drive.LiesBeneath(drive));
  EXPECT_FALSE(drive.LiesBeneath({2, "", "/mnt/a/kv"}));
}

TEST(Volume, AContainerSeesThatItsHostLacksTheDrive) {
  EXPECT_TRUE((Volume{2, "/cache", "/mnt/a/kv"}).LiesBeneath({1, "/cache", "/kv"}));
  EXPECT_FALSE((Volume{2, "/cache", "/pods/b/kv"}).LiesBeneath({2, "/cache", "/pods/a/kv"}));
}

TEST(Volume, ABindMountWithinOneFileSystemIsMissedToo) {
  EXPECT_TRUE((Volume{1, "", "/mnt/a/kv"}).LiesBeneath({1, "/mnt/a", "/srv/kv"}));
}

TEST(Volume, IsTheSameThroughALinkAndBeforeTheFolderExists) {
  const TempFolder memory("/dev/shm");
  const TempFolder other;
  const Volume planned = Must(Volume::Of(memory / "new/kv"));
  EXPECT_NE(planned.file_system_id, Must(Volume::Of("/proc")).file_system_id);
  std::filesystem::create_directory_symlink(memory.path(), other / "link");
  EXPECT_EQ(Must(Volume::Of(other / "link/new/kv/")), planned);
  std::filesystem::create_directories(memory / "new/kv");
  EXPECT_EQ(Must(MountedVolumeOf(memory / "new/kv", planned)), planned);
}

}  // namespace
}  // namespace kvloft
