// Opens one folder of a disk tier, and tells a mistake in the settings from a drive that fails. Any
// thread may call it, and it waits for storage.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "server/core/volume.h"
#include "server/tiers/disk/disk_tier.h"
#include "server/tiers/disk/drive.h"

namespace kvloft {

// `volume` is where this run last saw the folder, if it has. It is updated even if the drive then
// fails. With `try_first`, a test write comes before the scan of the table, which takes far longer.
//
// InvalidArgument and AlreadyExists are the operator's mistakes, and Unavailable is a fault of the
// drive. FailedPrecondition may be either: the path cannot be used, or the file system has no space
// at all.
absl::StatusOr<std::shared_ptr<Drive>> OpenDrive(const DiskOptions& options,
                                                 const std::string& folder,
                                                 std::optional<Volume>& volume, bool try_first);

}  // namespace kvloft
