// Copying that leaves the destination out of the CPU's caches.
#pragma once

#include <cstddef>

namespace kvloft {

// As memcpy, but without reading the destination first, which saves a third of the memory traffic.
// Other threads may see the bytes only after this one has called FinishStreamingCopies.
void StreamingCopy(std::byte* to, const std::byte* from, size_t size_bytes);
void FinishStreamingCopies();

}  // namespace kvloft
