// Makes the pool's files again when they have been deleted or replaced under the daemon, and moves
// the pool into them with its chunks. It works on a thread of its own. Any thread may call it.
//
// The kernel cannot give a deleted file a name again, so the bytes must be copied. The folder and
// its ledger come first, and purges succeed from then on. The memory follows slab by slab at the
// same addresses, so transfers go on and no more than one slab exists twice. The records come last,
// so a crash on the way leaves an empty pool and not a damaged one.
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
  // The memory moves in aligned stretches of this size, and purges pass between them.
  static constexpr uint64_t kStretchBytes = 64 * kMiB;
  // Runs the work while no device has the stretch pinned, or says why it cannot.
  using WhileUnpinned = std::function<absl::Status(Bytes, absl::FunctionRef<absl::Status()>)>;

  // All of these must outlive it.
  PoolRenewal(const ArenaFiles& files, PoolPages& pages, PoolTable& table, Arena& arena,
              Eraser& eraser)
      : files_(files), pages_(pages), table_(table), arena_(arena), eraser_(eraser) {}
  ~PoolRenewal() { closing_ = true; }

  // It may be null. The former one is not running once this returns.
  void SetUnpinning(WhileUnpinned unpinning);
  // Looks at the folder now and then.
  void Tick(absl::Time now);
  // Runs `task` on its thread, after making the folder again if it is gone.
  void WithFolder(ThreadPool::Task task);
  // The pool is unhealthy for as long as it would not survive a restart.
  void AddTo(TierState& state) const;

 private:
  enum class Stage : uint8_t { kWhole, kLost, kMoving };

  void Look();
  bool NoticeLoss();
  void RenewFolder();
  absl::Status MakeFiles();
  void BeginPass();
  void MoveFrom(const SharedFd& target, uint64_t offset_bytes, absl::Status left_out);
  absl::Status MoveStretch(uint64_t offset_bytes);
  absl::Status MoveSlab(size_t slab);
  absl::Status WriteTable();
  void NoteTrouble(const absl::Status& cause);

  const ArenaFiles& files_;
  PoolPages& pages_;
  PoolTable& table_;
  Arena& arena_;
  Eraser& eraser_;

  // These belong to the thread.
  SharedFd target_;
  SharedFd former_lock_;  // Keeps other daemons out of a folder that was only renamed.
  bool passing_ = false;  // A pass over the memory is under way.
  absl::Status logged_;

  Mutex unpinning_mutex_;
  WhileUnpinned unpinning_ ABSL_GUARDED_BY(unpinning_mutex_);

  mutable Mutex mutex_;
  absl::Time next_look_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  uint64_t losses_ ABSL_GUARDED_BY(mutex_) = 0;
  std::string last_error_ ABSL_GUARDED_BY(mutex_);
  std::atomic<Stage> stage_ = Stage::kWhole;
  std::atomic<bool> looking_ = false;
  std::atomic<bool> closing_ = false;
  ThreadPool thread_{"kvloft-renew", 1};
};

}  // namespace kvloft
