// How a folder's store keeps to its volume. test_shared_mounts.py unmounts a real one.
#include "server/tiers/fs/folder_store.h"

#include <filesystem>

#include "tests/support/testing.h"

namespace kvloft {
namespace {

TEST(FolderStoreTest, NothingIsCreatedBeneathTheMountPointOfAMissingVolume) {
  const TempFolder mount_point;
  const Volume former{.file_system_id = 1,
                      .mount_point = std::filesystem::canonical(mount_point.path()),
                      .inner_path = "/tier"};
  for (const bool read_only : {false, true}) {
    EXPECT_TRUE(Fails(OpenFolderStore(mount_point / "tier", read_only, {}, former),
                      absl::StatusCode::kUnavailable, "is not mounted"));
  }
  EXPECT_TRUE(std::filesystem::is_empty(mount_point.path()));
}

TEST(FolderStoreTest, ItTellsTheVolumeThatItWasOpenedOn) {
  const TempFolder folder;
  const Volume volume = Must(Volume::Of(folder / "tier"));
  EXPECT_EQ(Must(OpenFolderStore(folder / "tier", false, {}, volume))->volume(), volume);
}

}  // namespace
}  // namespace kvloft
