// The pool's records, in a mapping of its table file. Any thread may call it, under the arena's
// lock too.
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
  // The file grows by so much at a time.
  static constexpr uint64_t kStepBytes = 2048 * sizeof(Record);

  // Maps the table that Recover has prepared for so many pages. `files` must outlive this object.
  absl::Status Attach(const ArenaFiles& files, uint64_t capacity_pages);
  // Lets go of the file. Until the next Attach, records are neither stored nor cleared.
  void Detach();

  // May wait for the kernel. A chunk whose records find no room is served until the daemon ends.
  void Store(const Placement& placement);
  void Clear(uint32_t slot);

 private:
  bool Back(uint64_t size_bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Mutex mutex_;
  int fd_ ABSL_GUARDED_BY(mutex_) = -1;
  Mapping mapping_ ABSL_GUARDED_BY(mutex_);
  // Touching so much of the mapping cannot raise SIGBUS.
  uint64_t backed_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace kvloft
