#include "server/tiers/disk/device.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/log.h"
#include "common/status.h"
#include "server/core/chunk.h"

namespace kvloft {
namespace {

// Chunks are aligned to pages of 4 KiB, but direct I/O must cover whole sectors, which may be
// larger. From Linux 6.1 on, statx reports the alignment. On older kernels a trial read shows it.
bool RefusesSinglePages(int fd) {
#ifdef STATX_DIOALIGN
  if (struct statx about{}; statx(fd, "", AT_EMPTY_PATH, STATX_DIOALIGN, &about) == 0 &&
                            (about.stx_mask & STATX_DIOALIGN) != 0 &&
                            about.stx_dio_offset_align > kPageBytes) {
    return true;
  }
#endif
  const absl::StatusOr<Mapping> page = Mapping::Anonymous(kPageBytes);
  return page.ok() && pread(fd, page->data(), kPageBytes, 0) < 0 && errno == EINVAL;
}

}  // namespace

void PreferShortTimeSlices() {
  // The kernel's struct sched_attr, which the C library does not declare.
  struct {
    uint32_t size;
    uint32_t policy;
    uint64_t flags;
    int32_t nice;
    uint32_t priority;
    uint64_t runtime_ns;
    uint64_t deadline_ns;
    uint64_t period_ns;
  } attributes{};
  if (syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) != 0) return;
  attributes.runtime_ns = 100'000;
  if (attributes.policy == SCHED_OTHER) syscall(SYS_sched_setattr, 0, &attributes, 0);
}

absl::StatusOr<DataFile> OpenDataFile(const std::string& path, bool read_only) {
  const int flags = (read_only ? O_RDONLY : O_RDWR) | O_CLOEXEC | O_NOFOLLOW;
  DataFile file{.fd = UniqueFd(open(path.c_str(), flags | O_DIRECT))};
  if (!file.fd.valid() && errno == EINVAL) file.why_cached = "the file system has no O_DIRECT";
  if (file.fd.valid() && RefusesSinglePages(file.fd.get())) {
    file.why_cached = "the drive's sectors are larger than the 4 KiB that O_DIRECT would need";
  }
  if (!file.why_cached.empty()) file.fd = UniqueFd(open(path.c_str(), flags));
  if (!file.fd.valid()) return ErrnoError("cannot open ", path);
  return file;
}

absl::StatusOr<std::unique_ptr<Device>> OpenDevice(const std::string& path, IoEngine engine,
                                                   bool read_only) {
  KVLOFT_ASSIGN_OR_RETURN(DataFile opened, OpenDataFile(path, read_only));
  UniqueFd& file = opened.fd;
  const std::string cache_mode = opened.why_cached.empty() ? "O_DIRECT" : "page cache";
  if (!opened.why_cached.empty()) {
    LogWarning(path, ": ", opened.why_cached, ", so I/O goes through the page cache");
  }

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
