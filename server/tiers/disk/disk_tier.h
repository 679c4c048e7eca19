// The disk tier stores chunks on local drives. Each drive has an arena of its own, and a hash of a
// chunk's id chooses its drive. Drives fail and rejoin one by one, as drive_bay.h describes. Any
// thread may call the tier.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/core/volume.h"
#include "server/numa/sockets.h"
#include "server/policy/policy.h"
#include "server/tiers/disk/device.h"
#include "server/tiers/tier.h"

namespace kvloft {

struct TierType;

struct DiskOptions {
  std::string name = "disk";
  // One folder on each drive. Missing ones are created.
  std::vector<std::string> paths;
  // The drives share this size equally. Without it, each takes 80% of its free space.
  std::optional<uint64_t> size_bytes;
  // A read-only tier serves what the folders hold, ignores the size, and changes nothing.
  bool read_only = false;
  IoEngine io = IoEngine::kAuto;
  Policy policy = Policy::kAdaptive;
  int checkers = 2;  // How many threads of each drive checksum what it reads.
  // Each drive's threads run on the CPU socket that the drive is attached to.
  Sockets sockets;
  // A folder is not created while the volume on which an earlier run found it is unmounted.
  FormerVolumes former_volumes = NoFormerVolumes;
  // The deadline of one read or write. A purge or a probe fails once a drive has made no progress
  // on it for a few times as long.
  absl::Duration timeout = absl::Seconds(3);
  // How long OpenDiskTier waits for a drive that hangs. Such a drive joins when it answers.
  absl::Duration open_timeout = absl::InfiniteDuration();
  // How long the tier's destructor waits for its drives to sync and close. One that takes longer
  // goes on in the background, and keeps its folder locked meanwhile.
  absl::Duration stop_timeout = absl::InfiniteDuration();
  // Lets a test stand between the tier and each drive.
  std::function<std::unique_ptr<Device>(std::unique_ptr<Device>)> wrap_device;
};

// Opens the drives, and adopts the chunks that an earlier daemon left on them. Returns
// InvalidArgument if the options cannot work on this machine, and AlreadyExists if a running daemon
// has one of the folders. A drive that fails is not an error: the tier starts without it, even if
// it is the only one.
absl::StatusOr<std::unique_ptr<Tier>> OpenDiskTier(const DiskOptions& options);

// Describes `type=disk` and its settings.
TierType DiskType();

}  // namespace kvloft
