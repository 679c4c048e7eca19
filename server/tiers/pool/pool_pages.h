// Gives the pool's mapping its pages: reserved, so that touching them cannot raise SIGBUS, on their
// zone's socket, and huge. Any thread may call it.
//
// Each slab of the mapping knows the file that it maps, so the pool can move to another file slab
// by slab while its addresses stay. Whoever fills a chunk first passes IsBacked or Back, and a slab
// that is moving is not backed, so no write can land in the pages that are left behind.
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

// A descriptor of its own for an open file, which is closed with its last user.
using SharedFd = std::shared_ptr<const UniqueFd>;
absl::StatusOr<SharedFd> ShareFd(int fd);

class PoolPages {
 public:
  static constexpr uint64_t kSlabBytes = 8 * kMiB;

  // `memory` maps all of `file`, and outlives this object.
  PoolPages(const SharedFd& file, std::string path, Bytes memory, Sockets sockets);
  ~PoolPages();

  // One for each socket, in bytes. Empty if the pool is not divided.
  const std::vector<uint64_t>& zone_ends() const { return zone_ends_; }
  // False while the file system has no room for a slab.
  bool healthy() const { return healthy_; }

  Bytes memory() const { return memory_; }
  // Whether Back has nothing to do. All the calls below it may wait for the kernel.
  bool IsBacked(PageRange range) const;
  absl::Status Back(PageRange range);
  // Also maps the slabs that `bytes` touches and makes their pages huge, which pinned pages can no
  // longer become.
  absl::Status FaultIn(Bytes bytes);
  // Never by punching: a GPU has pinned the pages, and would go on copying to the former ones.
  absl::Status Zero(PageRange range);
  // Fills `bytes`, which are whole pages, through the file. So it is safe on pages that are not
  // backed, or that another thread is writing.
  absl::Status Read(uint64_t first_page, Bytes bytes);

  PageRange PagesOf(size_t slab) const;
  bool LiesIn(size_t slab, const SharedFd& file);
  // Copies the slab to the same place in `file`, maps that instead, and frees the former pages. No
  // GPU may have them pinned. `filling` is asked once no more writers can pass, and if it says that
  // one has, the result is Unavailable. The bytes stay readable throughout, whatever the result.
  absl::Status Move(size_t slab, const SharedFd& file, absl::FunctionRef<bool()> filling);

  // Once. Starts a thread for each zone.
  void FaultInAllInBackground();

 private:
  struct Slab {
    std::atomic<bool> backed = false;
    // Two threads that collapse the same pages at once can make each other fail.
    Mutex mutex;
    bool faulted_in ABSL_GUARDED_BY(mutex) = false;
    // Null while it lies in ordinary memory, between two files.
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
