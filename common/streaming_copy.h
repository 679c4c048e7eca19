// Copying that leaves the destination out of the CPU's caches.
#pragma once

#include <cstddef>

#include "absl/functional/function_ref.h"
#include "common/mapping.h"

namespace kvloft {

// As memcpy, but without reading the destination first, which saves a third of the memory traffic.
// Other threads may see the bytes only after this one has called FinishStreamingCopies.
void StreamingCopy(std::byte* to, const std::byte* from, size_t size_bytes);
// Also shows the bytes as they were copied, in order, a little at a time while they are in the
// nearest cache. Reading them there costs next to nothing beside the copy.
void StreamingCopy(std::byte* to, const std::byte* from, size_t size_bytes,
                   absl::FunctionRef<void(ConstBytes)> show);
void FinishStreamingCopies();

}  // namespace kvloft
