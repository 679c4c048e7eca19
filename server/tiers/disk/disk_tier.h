// The disk tier: an arena on each local drive, with the chunks spread over them by key. Each drive
// fails and returns by itself; see DriveBay.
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
  // Of all drives together, which share it equally. Without it each takes 80% of its free space.
  std::optional<uint64_t> size_bytes;
  // Serves what the folders hold, whatever the size, and changes nothing in them.
  bool read_only = false;
  IoEngine io = IoEngine::kAuto;
  Policy policy = Policy::kAdaptive;
  int checkers = 2;  // Threads of each drive that checksum what it reads.
  // Each drive's threads run on its socket.
  Sockets sockets;
  // A folder is not created while the volume on which an earlier run found it is unmounted.
  FormerVolumes former_volumes = NoFormerVolumes;
  // The tier's deadline. A drive's scrub or probe may stand still for a few times as long.
  absl::Duration timeout = absl::Seconds(3);
  // How long the opening waits for a drive that hangs. Such a drive joins when it answers.
  absl::Duration patience = absl::InfiniteDuration();
  // Lets a test stand between the tier and each drive.
  std::function<std::unique_ptr<Device>(std::unique_ptr<Device>)> wrap_device;
};

// Adopts what an earlier daemon left in the folders. InvalidArgument if the options cannot work on
// this machine, AlreadyExists if a live daemon has one of the folders. A drive that fails is no
// error: the tier begins without it, even if it is the only one.
absl::StatusOr<std::unique_ptr<Tier>> OpenDiskTier(const DiskOptions& options);

// Describes `type=disk` and its settings.
TierType DiskType();

}  // namespace kvloft
