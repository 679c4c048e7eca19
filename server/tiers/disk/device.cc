#include "server/tiers/disk/device.h"

#include <fcntl.h>

#include "common/log.h"
#include "common/status.h"
#include "server/tiers/disk/engines.h"

namespace kvloft {

absl::StatusOr<std::unique_ptr<Device>> OpenDevice(const std::string& path, IoEngine engine,
                                                   bool read_only) {
  const int flags = (read_only ? O_RDONLY : O_RDWR) | O_CLOEXEC | O_NOFOLLOW;
  std::string cache_mode = "O_DIRECT";
  UniqueFd file(open(path.c_str(), flags | O_DIRECT));
  if (!file.valid() && errno == EINVAL) {
    LogWarning(path, ": the file system has no O_DIRECT, so I/O goes through the page cache");
    cache_mode = "page cache";
    file = UniqueFd(open(path.c_str(), flags));
  }
  if (!file.valid()) return ErrnoError("cannot open ", path);

  if (engine != IoEngine::kThreads) {
    absl::StatusOr<std::unique_ptr<Device>> device = NewUringDevice(file, cache_mode);
    if (device.ok()) return device;
    if (engine == IoEngine::kUring) {
      return InvalidArgument(device.status().message(),
                             "; allow it in the seccomp profile, or set io=threads");
    }
    LogWarning(path, ": ", device.status().message(), "; using threads instead");
  }
  return NewThreadDevice(std::move(file), cache_mode);
}

}  // namespace kvloft
