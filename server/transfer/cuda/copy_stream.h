// Runs the copies of one GPU in one direction. Any thread may call it.
//
// The submitter thread puts batches on the CUDA stream, and the waiter thread sleeps until each has
// finished. So the next batch is queued while one runs, and pinning a slab for it does not delay
// the completion of an earlier one.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "common/thread_pool.h"
#include "server/transfer/cuda/context.h"
#include "server/transfer/cuda/copy_plan.h"
#include "server/transfer/cuda/pinned_pool.h"
#include "server/transfer/engine_memory.h"

namespace kvloft {

class CopyStream {
 public:
  // `context` must be current on the calling thread.
  static absl::StatusOr<std::unique_ptr<CopyStream>> Create(CudaContext& context, PinnedPool& pool,
                                                            Direction direction);
  // Waits for the copies in flight.
  ~CopyStream();

  // Works like EngineMemory::Copy. `regions` must stay valid until `done` runs.
  void Copy(absl::Span<const DeviceRegion> regions, std::vector<CopyRange> ranges,
            EngineMemory::Done done);

 private:
  CopyStream(CudaContext& context, PinnedPool& pool, Direction direction, CUstream stream);

  absl::Status Submit(CopyPlan plan);
  // These two submit `count` of the copies, starting at index `first`.
  absl::Status SubmitBatch(PlainCopies& copies, size_t first, size_t count);
  absl::Status SubmitEach(const PlainCopies& copies, size_t first, size_t count);
  absl::Status SubmitStridedBatch(absl::Span<const DmaRange> ranges);
  absl::Status SubmitEachStrided(absl::Span<const DmaRange> ranges);
  // Records an event at the current end of the stream. Returns null if the driver cannot.
  CUevent Mark();
  absl::Status Wait(CUevent mark);

  CudaContext& context_;
  const CudaDriver& driver_;
  PinnedPool& pool_;
  const bool to_engine_;
  CUstream stream_;
  // Only the submitter thread touches these two.
  CopyAbilities abilities_;
  bool strided_batches_;
  ThreadPool waiter_;
  ThreadPool submitter_;
};

}  // namespace kvloft
