// Chunks whose names and bytes follow from a number.
#pragma once

#include <cstring>
#include <random>
#include <vector>

#include "absl/strings/str_cat.h"
#include "server/core/chunk.h"

namespace kvloft {

inline ChunkInfo TestChunk(int number, uint32_t size_bytes = kPageBytes, uint32_t position = 0) {
  return {{SpaceId::Digest("space"), Key::Digest(absl::StrCat(number))}, size_bytes, position};
}

inline std::vector<std::byte> Noise(uint64_t seed, size_t size_bytes) {
  std::mt19937_64 random(seed);
  std::vector<uint64_t> words(size_bytes / sizeof(uint64_t) + 1);
  for (uint64_t& word : words) word = random();
  const auto* first = reinterpret_cast<const std::byte*>(words.data());
  return {first, first + size_bytes};
}

inline std::vector<std::byte> BytesFor(const ChunkInfo& chunk) {
  return Noise(StableHash(chunk.id), chunk.size_bytes);
}

inline void Scatter(ConstBytes bytes, absl::Span<const Bytes> pages) {
  for (const Bytes& span : pages) {
    const ConstBytes part = bytes.subspan(0, span.size());
    std::memcpy(span.data(), part.data(), part.size());
    bytes.remove_prefix(part.size());
  }
}

inline std::vector<std::byte> Gather(absl::Span<const Bytes> pages, size_t size_bytes) {
  std::vector<std::byte> bytes;
  for (const Bytes& span : pages) bytes.insert(bytes.end(), span.begin(), span.end());
  bytes.resize(size_bytes);
  return bytes;
}

}  // namespace kvloft
