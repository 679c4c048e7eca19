// Gives the pool's mapping its pages: reserved, so that touching them cannot raise SIGBUS, on their
// zone's socket, and huge. Any thread may call it.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "common/mapping.h"
#include "common/mutex.h"
#include "common/size.h"
#include "server/numa/sockets.h"

namespace kvloft {

class PoolPages {
 public:
  static constexpr uint64_t kSlabBytes = 8 * kMiB;

  // `memory` maps all of the file `fd`, and both outlive this object.
  PoolPages(int fd, std::string path, Bytes memory, Sockets sockets);
  ~PoolPages();

  // One for each socket, in bytes. Empty if the pool is not divided.
  const std::vector<uint64_t>& zone_ends() const { return zone_ends_; }
  // False while the file system has no room for a slab.
  bool healthy() const { return healthy_; }

  // These two may wait for the kernel.
  absl::Status Back(size_t slab);
  // Also maps the slabs that `bytes` touches and makes their pages huge, which pinned pages can no
  // longer become.
  absl::Status FaultIn(Bytes bytes);
  bool IsBacked(size_t slab) const { return slabs_[slab].backed; }

  // Once. Starts a thread for each zone.
  void FaultInAllInBackground();

 private:
  struct Slab {
    std::atomic<bool> backed = false;
    // Two threads that collapse the same pages at once can make each other fail.
    Mutex mutex;
    bool faulted_in ABSL_GUARDED_BY(mutex) = false;
  };

  Bytes SlabBytes(size_t slab) const { return memory_.subspan(slab * kSlabBytes, kSlabBytes); }
  Bytes ZoneBytes(size_t zone) const;
  absl::Span<const int> CpusNear(size_t slab) const;
  void PlaceZones();
  absl::Status FaultInSlab(size_t slab);

  const int fd_;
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
