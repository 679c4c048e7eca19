// The two ways to drive a file. `cache_mode` is for Describe.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/unique_fd.h"
#include "server/tiers/disk/device.h"

namespace kvloft {

// Takes `file` only if it succeeds.
absl::StatusOr<std::unique_ptr<Device>> NewUringDevice(UniqueFd& file,
                                                       const std::string& cache_mode);
std::unique_ptr<Device> NewThreadDevice(UniqueFd file, const std::string& cache_mode);

}  // namespace kvloft
