// Opens one folder of a disk tier, and tells a mistake in the settings from a drive that fails.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "server/core/volume.h"
#include "server/tiers/disk/disk_tier.h"
#include "server/tiers/disk/drive.h"

namespace kvloft {

// Waits for storage. `volume` is where the folder was last seen, if anywhere, and is brought up to
// date even if the drive then fails. With `try_first`, a round trip comes before the recovery,
// which takes far longer.
//
// InvalidArgument and AlreadyExists are the operator's mistakes. FailedPrecondition may be a
// mistake or a fault: the path cannot be used, or there is no room at all. Unavailable is a fault.
absl::StatusOr<std::shared_ptr<Drive>> OpenDrive(const DiskOptions& options,
                                                 const std::string& folder,
                                                 std::optional<Volume>& volume, bool try_first);

}  // namespace kvloft
