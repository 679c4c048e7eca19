// An ObjectStore in a folder of any POSIX file system. It uses no rename, link, lock or timestamp,
// because those are slow or unsound on some network file systems. Any thread may call the store.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "server/tiers/shared/object_store.h"

namespace kvloft {

// Creates the folder unless `read_only`. Files are private to their owner, or to the folder's group
// if that group may write to the folder. `formerly` is the volume that an earlier run found.
//
// Fails with InvalidArgument if the folder is unusable or its file system is smaller than
// `size_bytes`. Fails with Unavailable, and creates nothing, while MountedVolumeOf finds that its
// volume is not mounted.
absl::StatusOr<std::unique_ptr<ObjectStore>> OpenFolderStore(
    const std::string& folder, bool read_only, std::optional<uint64_t> size_bytes,
    const std::optional<Volume>& formerly = std::nullopt);

}  // namespace kvloft
