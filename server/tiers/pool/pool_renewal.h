// Recreates the pool's files if they are deleted or replaced while the daemon runs, and moves the
// pool into them with its chunks. It works on a thread of its own. Any thread may call it.
//
// The kernel cannot give a deleted file a name again, so the bytes must be copied. The folder and
// its purge ledger come first, and purges succeed from then on. The memory follows slab by slab at
// the same addresses, so transfers go on and no more than one slab exists twice. The records come
// last, so a crash on the way leaves an empty pool and not a damaged one.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "common/mutex.h"
#include "common/thread_pool.h"
#include "server/arena/arena.h"
#include "server/arena/erase/eraser.h"
#include "server/arena/format/arena_files.h"
#include "server/tiers/pool/pool_pages.h"
#include "server/tiers/pool/pool_table.h"
#include "server/tiers/tier.h"

namespace kvloft {

class PoolRenewal {
 public:
  // The memory moves in aligned stretches of this size. A purge can run between two stretches.
  static constexpr uint64_t kStretchBytes = 64 * kMiB;
  // Runs the work while no GPU has the stretch page-locked, or returns why it cannot.
  using WhileUnpinned = std::function<absl::Status(Bytes, absl::FunctionRef<absl::Status()>)>;

  // All the arguments must outlive this object.
  PoolRenewal(const ArenaFiles& files, PoolPages& pages, PoolTable& table, Arena& arena,
              Eraser& eraser)
      : files_(files), pages_(pages), table_(table), arena_(arena), eraser_(eraser) {}
  ~PoolRenewal() { closing_ = true; }

  // `unpinning` may be null. The function that it replaces is no longer running when this returns.
  void SetUnpinning(WhileUnpinned unpinning);
  // Has the thread check the folder, if a check is due.
  void Tick(absl::Time now);
  // Runs `task` on the renewal's thread, after recreating the folder if it is gone.
  void WithFolder(ThreadPool::Task task);
  // The pool is unhealthy for as long as it would not survive a restart.
  void AddTo(TierState& state) const;

 private:
  enum class Stage : uint8_t { kIntact, kLost, kMoving };

  void CheckFolder();
  bool DetectLoss();
  void RenewFolder();
  absl::Status MakeFiles();
  void BeginPass();
  void MoveFrom(const SharedFd& target, uint64_t offset_bytes, absl::Status skipped);
  absl::Status MoveStretch(uint64_t offset_bytes);
  absl::Status MoveSlab(size_t slab);
  absl::Status WriteTable();
  void RecordError(const absl::Status& cause);

  const ArenaFiles& files_;
  PoolPages& pages_;
  PoolTable& table_;
  Arena& arena_;
  Eraser& eraser_;

  // Only the renewal's thread uses these. `target_` is the new data file.
  SharedFd target_;
  SharedFd former_lock_;       // Keeps other daemons out of a folder that was only renamed.
  bool pass_running_ = false;  // A pass over the memory is under way.
  absl::Status last_logged_;

  Mutex unpinning_mutex_{LockRank::kPoolUnpinning};
  WhileUnpinned unpinning_ ABSL_GUARDED_BY(unpinning_mutex_);

  mutable Mutex mutex_{LockRank::kPoolPages};
  absl::Time next_look_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  uint64_t losses_ ABSL_GUARDED_BY(mutex_) = 0;
  std::string last_error_ ABSL_GUARDED_BY(mutex_);
  std::atomic<Stage> stage_ = Stage::kIntact;
  std::atomic<bool> check_queued_ = false;
  std::atomic<bool> closing_ = false;
  ThreadPool thread_{"kvloft-renew", 1};
};

}  // namespace kvloft
