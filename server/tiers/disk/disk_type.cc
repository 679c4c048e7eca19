#include "server/tiers/disk/disk_type.h"

#include "server/arena/format/arena_files.h"
#include "server/arena/format/arena_inspection.h"
#include "server/numa/binding.h"
#include "server/numa/topology.h"
#include "server/tiers/disk/disk_tier.h"

namespace kvloft {
namespace {

absl::StatusOr<std::unique_ptr<Tier>> Open(const TierConfig& config) {
  DiskOptions options{.name = config.name,
                      .paths = config.Texts("path"),
                      .size_bytes = config.size_bytes,
                      .read_only = config.read_only,
                      .policy = config.policy,
                      .checkers = ChecksumThreadsPerDevice(),
                      .sockets = ThisMachine(),
                      .former_volumes = config.former_volumes,
                      .timeout = config.timeout,
                      .patience = absl::Seconds(3)};
  if (config.Text("io") == "uring") options.io = IoEngine::kUring;
  if (config.Text("io") == "threads") options.io = IoEngine::kThreads;
  return OpenDiskTier(options);
}

absl::Status Inspect(const TierConfig& config, Inspection& inspection) {
  absl::Status status;
  for (const std::string& folder : config.Texts("path")) {
    status.Update(InspectArena(folder, inspection));
  }
  return status;
}

}  // namespace

TierType DiskType() {
  return {
      .name = "disk",
      .summary = "local drives, for this daemon alone",
      .keys = {{.name = "path",
                .kind = TierKey::Kind::kFolder,
                .value = "FOLDER",
                .meaning = "A folder on a local drive; repeat it for several drives",
                .repeats = true,
                .if_missing = "name a folder on a local drive"},
               {.name = "io",
                .kind = TierKey::Kind::kChoice,
                .value = "auto|uring|threads",
                .meaning = "auto is io_uring where the kernel allows it (default: auto)"}},
      .size_meaning = "Of all its drives together (default: 80% of their free space)",
      .timeout = absl::Seconds(3),
      .open = Open,
      .inspect = Inspect,
      .recognise = ArenaFiles::LieIn,
      .check_folder = ArenaFiles::CheckContents,
  };
}

}  // namespace kvloft
