// The file system that a folder lies on. It tells an unmounted volume from an empty one, so that
// nothing is created beneath a bare mount point. The calls may wait for storage.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "absl/status/statusor.h"

namespace kvloft {

struct Volume {
  // Of `folder`, or of the nearest folder above it that exists. A drive that answers only with
  // errors is still known by its mount point.
  static absl::StatusOr<Volume> Of(const std::string& folder);

  // Whether this is what shows at a folder's path once `former` has been unmounted. A replaced
  // drive is not: it has another id, and lies where the former one did.
  bool LiesBeneath(const Volume& former) const;

  friend bool operator==(const Volume&, const Volume&) = default;

  uint64_t file_system_id = 0;
  std::string mount_point;
  // The folder's path from the root of its file system. In a container, whose mount points are
  // always there, only this shows that the host lacks the drive.
  std::string inner_path;
};

// The volume of `folder`, or Unavailable if the volume that belongs there is not mounted: the one
// on which the folder lay `formerly`, or one that /etc/fstab names.
absl::StatusOr<Volume> MountedVolumeOf(const std::string& folder,
                                       const std::optional<Volume>& formerly);

// Returns the volume on which an earlier run of the daemon found a folder, if it is known. It
// returns Unavailable while the answer may still come from a slow drive, and the folder must then
// not be created. It may wait for storage, and any thread may call it.
using FormerVolumes = std::function<absl::StatusOr<std::optional<Volume>>(const std::string&)>;
inline std::optional<Volume> NoFormerVolumes(const std::string& /*folder*/) { return std::nullopt; }

}  // namespace kvloft
