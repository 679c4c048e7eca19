// The copies of one GPU in one direction. Any thread may call it.
//
// One thread puts batches on the stream and another sleeps until each has finished. So the next
// batch is queued while one runs, and pinning a slab for it does not delay an earlier answer.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "common/workers.h"
#include "server/transfer/cuda/context.h"
#include "server/transfer/cuda/copy_plan.h"
#include "server/transfer/cuda/pinned_pool.h"
#include "server/transfer/engine_memory.h"

namespace kvloft {

// Where a region lies in the daemon's address space.
struct DeviceRegion {
  CUdeviceptr begin = 0;
  // Where each of the allocations that it lies in ends, in order.
  std::vector<CUdeviceptr> allocation_ends;
};

class CopyStream {
 public:
  // `context` is current.
  static absl::StatusOr<std::unique_ptr<CopyStream>> Create(CudaContext& context, PinnedPool& pool,
                                                            Direction direction);
  // Waits for the copies under way.
  ~CopyStream();

  // As EngineMemory::Copy. `regions` stays valid until `done` runs.
  void Copy(absl::Span<const DeviceRegion> regions, std::vector<CopyRange> ranges,
            EngineMemory::Done done);

 private:
  CopyStream(CudaContext& context, PinnedPool& pool, Direction direction, CUstream stream);

  std::vector<DmaRange> Resolve(absl::Span<const DeviceRegion> regions,
                                absl::Span<const CopyRange> ranges);
  absl::Status Submit(const CopyPlan& plan);
  absl::Status SubmitBatch(absl::Span<const DmaRange> ranges);
  absl::Status SubmitEach(absl::Span<const DmaRange> ranges);
  absl::Status SubmitStrided(const StridedCopy& copy);
  // Null if the driver cannot mark this point of the stream.
  CUevent Mark();
  absl::Status Wait(CUevent mark);

  CudaContext& context_;
  const CudaDriver& driver_;
  PinnedPool& pool_;
  const bool to_engine_;
  CUstream stream_;
  CopyAbilities abilities_;  // Belongs to the submitter.
  Workers waiter_;
  Workers submitter_;
};

}  // namespace kvloft
