// The bytes that the benchmarks store under a key. They follow from the key alone, so any run can
// check what another stored. With a and b the key's two 64-bit words, word i of a chunk is
// a + i * (b | 1), so no word equals another of the chunk.
#pragma once

#include "common/id.h"
#include "common/mapping.h"

namespace kvloft::bench {

void FillContent(const Key& key, Bytes chunk);
bool HasContent(const Key& key, ConstBytes chunk);

}  // namespace kvloft::bench
