// Makes the driver's calls for a CopyPlan. The context must be current on the calling thread.
#pragma once

#include "absl/status/status.h"
#include "server/transfer/cuda/context.h"
#include "server/transfer/cuda/copy_plan.h"
#include "server/transfer/cuda/copy_ways.h"
#include "server/transfer/engine_memory.h"

namespace kvloft {

// Returns what the driver and the GPU can do, with nothing measured.
CopyChoices DefaultChoicesFor(const CudaContext& context);

// Queues the part of `plan` that goes by `way`. After an error some of it may be on the stream.
absl::Status SubmitCopies(CudaContext& context, CUstream stream, Direction direction,
                          CopyPlan& plan, CopyWay way);

}  // namespace kvloft
