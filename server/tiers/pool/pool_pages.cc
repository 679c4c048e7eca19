#include "server/tiers/pool/pool_pages.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <utility>

#include "absl/strings/str_join.h"
#include "common/file_io.h"
#include "common/log.h"
#include "common/status.h"
#include "server/arena/erase/zeroing.h"
#include "server/core/chunk.h"
#include "server/numa/binding.h"

namespace kvloft {
namespace {

constexpr uint64_t kSlabPages = PoolPages::kSlabBytes / kPageBytes;

// Calls `visit` with each slab that the range touches, and the part of the range that lies in it.
absl::Status ForEachSlab(PageRange range,
                         absl::FunctionRef<absl::Status(size_t, PageRange)> visit) {
  for (uint64_t first = range.first, end = 0; first < range.end(); first = end) {
    end = std::min(range.end(), (first / kSlabPages + 1) * kSlabPages);
    KVLOFT_RETURN_IF_ERROR(visit(first / kSlabPages, {first, end - first}));
  }
  return absl::OkStatus();
}

// Asks for huge pages, and for the chunks to be left out of core dumps. Failures are harmless.
void Advise(Bytes memory) {
  madvise(memory.data(), memory.size(), MADV_HUGEPAGE);
  madvise(memory.data(), memory.size(), MADV_DONTDUMP);
}

}  // namespace

absl::StatusOr<SharedFd> ShareFd(int fd) {
  UniqueFd own(fcntl(fd, F_DUPFD_CLOEXEC, 0));
  if (!own.valid()) return ErrnoError("cannot duplicate a descriptor");
  return std::make_shared<const UniqueFd>(std::move(own));
}

static_assert(Sockets::kZoneStepBytes % PoolPages::kSlabBytes == 0);

PoolPages::PoolPages(const SharedFd& file, std::string path, Bytes memory, Sockets sockets)
    : path_(std::move(path)),
      memory_(memory),
      sockets_(std::move(sockets)),
      zone_ends_(sockets_.ZoneEnds(memory.size())),
      slabs_((memory.size() + kSlabBytes - 1) / kSlabBytes) {
  for (Slab& slab : slabs_) slab.file = file;
  Advise(memory_);
  if (!zone_ends_.empty()) PlaceZones();
}

PoolPages::~PoolPages() {
  closing_ = true;
  for (std::thread& thread : threads_) thread.join();
}

bool PoolPages::IsAllocated(PageRange range) const {
  for (size_t slab = range.first / kSlabPages; slab * kSlabPages < range.end(); ++slab) {
    if (!slabs_[slab].backed) return false;
  }
  return true;
}

absl::Status PoolPages::EnsureAllocated(PageRange range) {
  return ForEachSlab(range, [this](size_t slab, PageRange part) {
    Slab& state = slabs_[slab];
    if (state.backed) return absl::OkStatus();
    MutexLock lock(state.mutex);
    if (BackSlab(slab).ok()) return absl::OkStatus();
    // The file system is full, but these very pages may be there already.
    return ReserveSpace(state.file->get(), part.first * kPageBytes, part.count * kPageBytes);
  });
}

absl::Status PoolPages::BackSlab(size_t slab) {
  if (slabs_[slab].backed) return absl::OkStatus();
  // If the kernel refused the zones' NUMA policy, pages come from the socket of the CPU that
  // allocates them.
  const OnCpus near(CpusNear(slab));
  const absl::Status status =
      ReserveSpace(slabs_[slab].file->get(), slab * kSlabBytes, SlabBytes(slab).size());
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
    MutexLock lock(slabs_[slab].mutex);
    KVLOFT_RETURN_IF_ERROR(FaultInSlab(slab));
  }
  return absl::OkStatus();
}

absl::Status PoolPages::Zero(PageRange range) {
  return ForEachSlab(range, [this](size_t slab, PageRange part) {
    Slab& state = slabs_[slab];
    MutexLock lock(state.mutex);
    if (!state.backed) return OverwritePages(state.file->get(), part);
    std::memset(memory_.data() + part.first * kPageBytes, 0, part.count * kPageBytes);
    return absl::OkStatus();
  });
}

absl::Status PoolPages::Read(uint64_t first_page, Bytes bytes) {
  return ForEachSlab({first_page, bytes.size() / kPageBytes}, [&](size_t slab, PageRange part) {
    Slab& state = slabs_[slab];
    const Bytes to = bytes.subspan((part.first - first_page) * kPageBytes, part.count * kPageBytes);
    MutexLock lock(state.mutex);
    if (state.file != nullptr) return ReadAt(state.file->get(), part.first * kPageBytes, to);
    std::memcpy(to.data(), memory_.data() + part.first * kPageBytes, to.size());
    return absl::OkStatus();
  });
}

PageRange PoolPages::PagesOf(size_t slab) const {
  return {slab * kSlabPages, SlabBytes(slab).size() / kPageBytes};
}

bool PoolPages::LiesIn(size_t slab, const SharedFd& file) {
  MutexLock lock(slabs_[slab].mutex);
  return slabs_[slab].file == file;
}

absl::Status PoolPages::Move(size_t slab, const SharedFd& file, absl::FunctionRef<bool()> filling) {
  Slab& state = slabs_[slab];
  MutexLock lock(state.mutex);
  const bool was_backed = state.backed.exchange(false);
  if (filling()) {
    state.backed = was_backed;
    return absl::UnavailableError("a transfer is writing to its memory");
  }
  const OnCpus near(CpusNear(slab));
  const SharedFd former = state.file;
  absl::Status status = Remap(slab, file);
  // The file system may have no space for a second copy of even one slab. Going through anonymous
  // memory frees the old copy first.
  if (!status.ok() && former != nullptr && Remap(slab, nullptr).ok()) status = Remap(slab, file);
  state.backed = was_backed || state.file != former;
  if (status.ok() && std::exchange(state.faulted_in, false)) FaultInSlab(slab).IgnoreError();
  return status;
}

// Copies the slab into `file`, or into anonymous memory if that is null, and maps the copy at the
// slab's address. After an error the slab is as it was.
absl::Status PoolPages::Remap(size_t slab, const SharedFd& file) {
  const Bytes bytes = SlabBytes(slab);
  const uint64_t offset_bytes = slab * kSlabBytes;
  constexpr int kAccess = PROT_READ | PROT_WRITE;
  if (file != nullptr)
    KVLOFT_RETURN_IF_ERROR(ReserveSpace(file->get(), offset_bytes, bytes.size()));
  void* const address =
      file != nullptr ? mmap(nullptr, bytes.size(), kAccess, MAP_SHARED, file->get(), offset_bytes)
                      : mmap(nullptr, bytes.size(), kAccess, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (address == MAP_FAILED) return ErrnoError("cannot map ", bytes.size(), " bytes");
  const Bytes copy(static_cast<std::byte*>(address), bytes.size());
  Advise(copy);
  SharedFd& former = slabs_[slab].file;
  absl::Status status;
  if (former != nullptr) {
    status = ReadAt(former->get(), offset_bytes, copy);
  } else {
    std::memcpy(copy.data(), bytes.data(), bytes.size());
  }
  // mremap replaces the mapping atomically, so a concurrent reader sees the old pages or the new.
  if (status.ok() && mremap(address, bytes.size(), bytes.size(), MREMAP_MAYMOVE | MREMAP_FIXED,
                            bytes.data()) == MAP_FAILED) {
    status = ErrnoError("cannot remap ", bytes.size(), " bytes");
  }
  if (!status.ok()) {
    munmap(address, bytes.size());
    return status;
  }
  // Where the file system cannot punch, the pages are freed when the last slab has left the file.
  if (former != nullptr) {
    fallocate(former->get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset_bytes, kSlabBytes);
  }
  former = file;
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
  if (state.faulted_in) return absl::OkStatus();
  const OnCpus near(CpusNear(slab));
  KVLOFT_RETURN_IF_ERROR(BackSlab(slab));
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
