// Predicts the copies that a registration will cause, by planning a few scattered blocks of each of
// its layouts. It touches no memory and never calls CUDA, so any thread may call it.
#pragma once

#include <cstdint>
#include <map>
#include <utility>

#include "absl/types/span.h"
#include "server/transfer/cuda/copy_plan.h"
#include "server/transfer/cuda/copy_ways.h"
#include "server/transfer/layout.h"

namespace kvloft {

// Maps the size of a descriptor's rows and their number to the bytes in all such descriptors.
using BytesByShape = std::map<std::pair<uint64_t, uint64_t>, uint64_t>;

BytesByShape SampleShapes(absl::Span<const DeviceRegion> regions, absl::Span<const Layout> layouts,
                          const CopyChoices& choices);

// Returns the bytes per second at which `shapes` are copied, or 0 if one of them was not measured.
double ExpectedSpeed(const BytesByShape& shapes, const CopyChoices& choices);

}  // namespace kvloft
