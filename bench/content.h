// The bytes that the benchmarks store under a key. They depend on the key alone, so any run can
// check what another stored. If a and b are the key's two 64-bit words, word i of a chunk is a + i
// * (b | 1), so all words of a chunk differ.
#pragma once

#include <cstdint>

#include "common/id.h"
#include "common/mapping.h"

namespace kvloft::bench {

// `part` begins at `offset_bytes` in the chunk, which is a multiple of 8.
void FillContent(const Key& key, Bytes part, uint64_t offset_bytes = 0);
bool HasContent(const Key& key, ConstBytes part, uint64_t offset_bytes = 0);

}  // namespace kvloft::bench
