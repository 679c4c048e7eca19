// Writes the records of the pool's chunks into a mapping of its table file, from which the next
// daemon adopts them. Any thread may call it, also while holding the arena's lock.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "common/mapping.h"
#include "common/mutex.h"
#include "server/arena/format/arena_files.h"
#include "server/arena/format/table.h"

namespace kvloft {

class PoolTable {
 public:
  // The file grows in steps of this size.
  static constexpr uint64_t kStepBytes = 2048 * sizeof(Record);

  // Maps the table, which Recover has prepared for `capacity_pages`. `files` must outlive this
  // object.
  absl::Status Attach(const ArenaFiles& files, uint64_t capacity_pages);
  // Unmaps the file. Until the next Attach, Store and Clear do nothing.
  void Detach();

  // Store may wait for the kernel. If the file system has no space for the records, the chunk is
  // still served, but does not survive a restart.
  void Store(const Placement& placement);
  void Clear(uint32_t slot);

 private:
  bool EnsureAllocated(uint64_t size_bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Mutex mutex_;
  int fd_ ABSL_GUARDED_BY(mutex_) = -1;
  Mapping mapping_ ABSL_GUARDED_BY(mutex_);
  // The length of the part of the mapping that can be touched without SIGBUS.
  uint64_t allocated_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace kvloft
