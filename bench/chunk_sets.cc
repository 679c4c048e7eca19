#include "bench/chunk_sets.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "bench/content.h"

namespace kvloft::bench {

ChunkSets ChunkSets::Within(uint64_t limit_bytes) const {
  ChunkSets sets = *this;
  sets.chunks = std::min(limit_bytes / chunk_bytes, kMaxChunks);
  return sets;
}

std::vector<Key> ChunkSets::Keys(uint32_t set) const {
  std::vector<Key> keys(chunks);
  for (uint32_t i = 0; i < chunks; ++i) keys[i] = Key::Digest(absl::StrCat(set, "/", i));
  return keys;
}

void ChunkSets::Fill(uint32_t set, Bytes bytes) const {
  for (const Key& key : Keys(set)) {
    FillContent(key, bytes.first(chunk_bytes));
    bytes.remove_prefix(chunk_bytes);
  }
}

}  // namespace kvloft::bench
