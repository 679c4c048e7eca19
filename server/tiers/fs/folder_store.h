// An ObjectStore in a folder of any POSIX file system. It uses no rename, link, lock or timestamp,
// which are slow or unsound on some network file systems.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "server/tiers/shared/object_store.h"

namespace kvloft {

// Creates the folder unless `read_only`. Files are private to their owner, and to the folder's
// group too if that may write to it. InvalidArgument if the folder cannot serve, or if its file
// system is smaller than `size_bytes`. Unavailable, with nothing created, while its volume is not
// mounted, as MountedVolumeOf judges it.
absl::StatusOr<std::unique_ptr<ObjectStore>> OpenFolderStore(
    const std::string& folder, bool read_only, std::optional<uint64_t> size_bytes,
    const std::optional<Volume>& formerly = std::nullopt);

}  // namespace kvloft
