// Times each way to copy pieces of one size, and checks the bytes that it delivers. It copies only
// between buffers of its own, and frees them before it returns. It blocks on the driver, and the
// context must be current on the calling thread.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "server/transfer/cuda/context.h"
#include "server/transfer/cuda/copy_ways.h"
#include "server/transfer/cuda/hang_watch.h"
#include "server/transfer/engine_memory.h"

namespace kvloft {

struct TrialResults {
  CopySpeeds speeds;
  double contiguous_bytes_per_second = 0;
  // An error for each way whose call failed, or that delivered a wrong byte.
  ByWay<absl::Status> faults;
};

// Tries the ways that `choices` allows. Returns an error if there is no memory for the buffers, or
// if single calls do not work. If those deliver wrong bytes it also fails the context, since no
// way can be checked without them.
absl::StatusOr<TrialResults> RunCopyTrials(CudaContext& context, Direction direction,
                                           uint64_t row_bytes, const CopyChoices& choices,
                                           HangWatch& watch);

}  // namespace kvloft
