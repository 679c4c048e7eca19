// The rows of `kvloft-bench transfer` that measure a daemon under contention, or an idle one.
// `large` describes sets of the prefix's size, and `small` the chunks of the small loads.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "bench/transfer.h"

namespace kvloft::bench {

using Comparisons = absl::StatusOr<std::vector<Comparison>>;

Comparisons MeasureSaturated(const TransferOptions& options, const ChunkSets& small);
Comparisons MeasureBehind(const TransferOptions& options, const ChunkSets& large, ChunkSets small);
Comparisons MeasureClients(const TransferOptions& options, const ChunkSets& large);
Comparisons MeasureIdle(const TransferOptions& options, const ChunkSets& small);

}  // namespace kvloft::bench
