// Runs the copies of one GPU in one direction. Any thread may call it.
//
// The submitter thread puts batches on the CUDA stream, and the waiter thread sleeps until each has
// finished. So the next batch is queued while one runs, and pinning a slab for it does not delay
// the completion of an earlier one.
//
// If the driver refuses a call, the batch is planned again without that way, down to single calls.
//
// If the driver hangs, the batches that it has been given are not answered until it lets go of
// them. CUDA cannot take a copy back, and an answer would free the pool's pages and the engine's
// blocks for other bytes while the copy may still write to them. Their clients give up by their own
// timeouts. The batches that the driver has not seen fail, at the latest at the next Tick.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "common/mutex.h"
#include "common/thread_pool.h"
#include "server/transfer/cuda/context.h"
#include "server/transfer/cuda/copy_plan.h"
#include "server/transfer/cuda/copy_trials.h"
#include "server/transfer/cuda/gpu_stats.h"
#include "server/transfer/cuda/hang_watch.h"
#include "server/transfer/cuda/pinned_pool.h"
#include "server/transfer/engine_memory.h"

namespace kvloft {

class CopyStream {
 public:
  // `context` must be current on the calling thread.
  static absl::StatusOr<std::unique_ptr<CopyStream>> Create(CudaContext& context, PinnedPool& pool,
                                                            Direction direction,
                                                            std::optional<CopyWay> forced);
  // Waits for the copies in flight.
  ~CopyStream();

  // Works like EngineMemory::Copy. `regions` must stay valid until `done` runs.
  void Copy(absl::Span<const DeviceRegion> regions, std::vector<CopyRange> ranges,
            EngineMemory::Done done);

  // Later copies take the ways that these results favour.
  void Adopt(const TrialResults& results);

  // Works like CudaIpc::Tick.
  void Tick(absl::Duration elapsed);
  // Returns an error while a copy hangs.
  absl::Status health() const { return watch_.health(); }
  // Works like CudaIpc::WaitForCopies.
  bool WaitForCopies() const { return watch_.WaitUntilIdle(); }

  Direction direction() const { return direction_; }
  CopyChoices choices() const;
  GpuCopyStats stats() const;

 private:
  struct Job {
    absl::Span<const DeviceRegion> regions;
    std::vector<CopyRange> ranges;
    EngineMemory::Done done;
  };

  CopyStream(CudaContext& context, PinnedPool& pool, Direction direction,
             std::optional<CopyWay> forced, CUstream stream);

  std::optional<Job> NextJob();
  void Start(Job job);
  absl::Status Submit(const Job& job);
  // Stops using each way that has an error in `faults`.
  void Disable(const ByWay<absl::Status>& faults);
  // Records an event at the current end of the stream. Returns null if the driver cannot.
  CUevent Mark();
  absl::Status Wait(CUevent mark);

  CudaContext& context_;
  const CudaDriver& driver_;
  PinnedPool& pool_;
  const Direction direction_;
  CUstream stream_;
  HangWatch watch_;
  mutable Mutex mutex_;
  std::deque<Job> jobs_ ABSL_GUARDED_BY(mutex_);     // Those that the submitter has not begun.
  bool submitting_ ABSL_GUARDED_BY(mutex_) = false;  // Whether it will look at `jobs_` again.
  GpuCopyStats stats_ ABSL_GUARDED_BY(mutex_);
  ThreadPool waiter_;
  ThreadPool submitter_;
};

}  // namespace kvloft
