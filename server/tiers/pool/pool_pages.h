// Provides the physical memory behind the pool's mapping. Pages are allocated before use, so that
// touching them cannot raise SIGBUS. They come from their zone's CPU socket, and are huge pages
// where possible. Any thread may call it.
//
// The mapping is divided into slabs. A slab is "backed" once all of its pages are allocated. Each
// slab records which file it maps, so the pool can move to another file slab by slab while its
// addresses stay the same. A writer calls IsAllocated or EnsureAllocated before it fills a chunk,
// and a slab counts as not backed while it moves. So no write can land in the pages that are left
// behind.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/mapping.h"
#include "common/mutex.h"
#include "common/size.h"
#include "common/unique_fd.h"
#include "server/arena/free_space.h"
#include "server/numa/sockets.h"

namespace kvloft {

// ShareFd duplicates a descriptor. The duplicate is closed when its last owner releases it.
using SharedFd = std::shared_ptr<const UniqueFd>;
absl::StatusOr<SharedFd> ShareFd(int fd);

class PoolPages {
 public:
  static constexpr uint64_t kSlabBytes = 8 * kMiB;

  // `memory` maps all of `file`, and outlives this object.
  PoolPages(const SharedFd& file, std::string path, Bytes memory, Sockets sockets);
  ~PoolPages();

  // Returns the offset in bytes at which each socket's zone ends. It is empty if there are no
  // zones.
  const std::vector<uint64_t>& zone_ends() const { return zone_ends_; }
  // Returns false while the file system has no space for a slab.
  bool healthy() const { return healthy_; }

  Bytes memory() const { return memory_; }
  // IsAllocated says whether the range is allocated, and never waits. EnsureAllocated allocates it.
  // EnsureAllocated and all the calls below it may wait for the kernel.
  bool IsAllocated(PageRange range) const;
  absl::Status EnsureAllocated(PageRange range);
  // Backs the slabs that `bytes` touches, fills their page tables and collapses them into huge
  // pages. It must come before page-locking, after which pages cannot be collapsed.
  absl::Status FaultIn(Bytes bytes);
  // Overwrites the range with zeros. It never punches a hole, because a GPU that has the pages
  // locked would go on copying to the former ones.
  absl::Status Zero(PageRange range);
  // Reads whole pages into `bytes` through the file and not the mapping. That is safe even for
  // pages that are not backed, or that another thread is writing.
  absl::Status Read(uint64_t first_page, Bytes bytes);

  PageRange PagesOf(size_t slab) const;
  bool LiesIn(size_t slab, const SharedFd& file);
  // Copies the slab to the same offset in `file`, maps that instead, and frees the former pages. No
  // GPU may have them page-locked. Move first shuts out new writers, and then calls `filling`,
  // which says whether an earlier writer is still at work. If so, it returns Unavailable. The bytes
  // stay readable throughout, whatever the result.
  absl::Status Move(size_t slab, const SharedFd& file, absl::FunctionRef<bool()> filling);

  // Starts a thread for each zone, which faults in its pages. It may be called only once.
  void FaultInAllInBackground();

 private:
  struct Slab {
    std::atomic<bool> backed = false;
    // Two threads that collapse the same pages at once can make each other fail.
    Mutex mutex{LockRank::kPoolPages};
    bool faulted_in ABSL_GUARDED_BY(mutex) = false;
    // It is null while the slab is in anonymous memory, on its way between two files.
    SharedFd file ABSL_GUARDED_BY(mutex);
  };

  Bytes SlabBytes(size_t slab) const { return memory_.subspan(slab * kSlabBytes, kSlabBytes); }
  Bytes ZoneBytes(size_t zone) const;
  absl::Span<const int> CpusNear(size_t slab) const;
  void PlaceZones();
  // These three need the slab's lock.
  absl::Status BackSlab(size_t slab) ABSL_NO_THREAD_SAFETY_ANALYSIS;
  absl::Status FaultInSlab(size_t slab) ABSL_NO_THREAD_SAFETY_ANALYSIS;
  absl::Status Remap(size_t slab, const SharedFd& file) ABSL_NO_THREAD_SAFETY_ANALYSIS;

  const std::string path_;
  const Bytes memory_;
  const Sockets sockets_;
  const std::vector<uint64_t> zone_ends_;
  std::vector<Slab> slabs_;
  std::atomic<bool> healthy_ = true;
  std::atomic<bool> closing_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace kvloft
