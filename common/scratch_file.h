// Files for trying a folder out, which leave nothing behind.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "common/unique_fd.h"

namespace kvloft {

// The folder itself if it exists, or else the nearest above it that does.
std::string NearestExisting(const std::string& folder);

// An empty file without a name, in NearestExisting(folder).
absl::StatusOr<UniqueFd> OpenScratchFile(const std::string& folder);

// Turns O_DIRECT on.
absl::Status BypassPageCache(int fd);

}  // namespace kvloft
