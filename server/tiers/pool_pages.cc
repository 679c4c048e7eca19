#include "server/tiers/pool_pages.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "absl/strings/str_join.h"
#include "common/file_io.h"
#include "common/log.h"
#include "common/status.h"
#include "server/numa/binding.h"

namespace kvloft {

static_assert(Sockets::kZoneStepBytes % PoolPages::kSlabBytes == 0);

PoolPages::PoolPages(int fd, std::string path, Bytes memory, Sockets sockets)
    : fd_(fd),
      path_(std::move(path)),
      memory_(memory),
      sockets_(std::move(sockets)),
      zone_ends_(sockets_.ZoneEnds(memory.size())),
      slabs_((memory.size() + kSlabBytes - 1) / kSlabBytes) {
  // Both are only advice. Prompts stay out of core dumps.
  madvise(memory_.data(), memory_.size(), MADV_HUGEPAGE);
  madvise(memory_.data(), memory_.size(), MADV_DONTDUMP);
  if (!zone_ends_.empty()) PlaceZones();
}

PoolPages::~PoolPages() {
  closing_ = true;
  for (std::thread& thread : threads_) thread.join();
}

absl::Status PoolPages::Back(size_t slab) {
  if (IsBacked(slab)) return absl::OkStatus();
  // Where the zones' policy was refused, pages come from the socket of the CPU that asks for them.
  const OnCpus near(CpusNear(slab));
  const absl::Status status = ReserveSpace(fd_, slab * kSlabBytes, SlabBytes(slab).size());
  if (healthy_.exchange(status.ok()) && !status.ok()) {
    LogError(path_, ": ", status.message(),
             "; stores are dropped until its file system has room for the whole pool");
  }
  if (status.ok()) slabs_[slab].backed = true;
  return status;
}

absl::Status PoolPages::FaultIn(Bytes bytes) {
  const uint64_t begin = bytes.data() - memory_.data();
  for (size_t slab = begin / kSlabBytes; slab * kSlabBytes < begin + bytes.size(); ++slab) {
    if (closing_) return absl::CancelledError("the pool is closing");
    KVLOFT_RETURN_IF_ERROR(FaultInSlab(slab));
  }
  return absl::OkStatus();
}

void PoolPages::FaultInAllInBackground() {
  for (size_t zone = 0; zone < std::max<size_t>(zone_ends_.size(), 1); ++zone) {
    threads_.emplace_back([this, bytes = zone_ends_.empty() ? memory_ : ZoneBytes(zone)] {
      pthread_setname_np(pthread_self(), "kvloft-fault-in");
      FaultIn(bytes).IgnoreError();  // What is left is backed as it is needed.
    });
  }
}

Bytes PoolPages::ZoneBytes(size_t zone) const {
  return memory_.first(zone_ends_[zone]).subspan(zone == 0 ? 0 : zone_ends_[zone - 1]);
}

absl::Span<const int> PoolPages::CpusNear(size_t slab) const {
  if (zone_ends_.empty()) return {};
  const size_t zone = std::ranges::upper_bound(zone_ends_, slab * kSlabBytes) - zone_ends_.begin();
  return sockets_.all()[zone].cpus;
}

void PoolPages::PlaceZones() {
  std::vector<std::string> zones;
  for (size_t zone = 0; zone < zone_ends_.size(); ++zone) {
    const std::vector<int>& nodes = sockets_.all()[zone].memory_nodes;
    const Bytes bytes = ZoneBytes(zone);
    if (bytes.empty()) continue;
    const bool bound = TakePagesFrom(nodes, bytes);
    zones.push_back(absl::StrCat(FormatSize(bytes.size()), " on NUMA node ",
                                 absl::StrJoin(nodes, "+"), bound ? "" : " (by first touch)"));
  }
  LogInfo("memory: ", absl::StrJoin(zones, ", "));
}

absl::Status PoolPages::FaultInSlab(size_t slab) {
  Slab& state = slabs_[slab];
  MutexLock lock(state.mutex);
  if (state.faulted_in) return absl::OkStatus();
  const OnCpus near(CpusNear(slab));
  KVLOFT_RETURN_IF_ERROR(Back(slab));
  // Kernels before 5.14 answer EINVAL, and fault each page in on its first use.
  const Bytes bytes = SlabBytes(slab);
  if (madvise(bytes.data(), bytes.size(), MADV_POPULATE_WRITE) != 0 && errno != EINVAL) {
    return ErrnoError("faulting in its pages");
  }
  MoveToHugePages(bytes);
  state.faulted_in = true;
  return absl::OkStatus();
}

}  // namespace kvloft
