// Bytes that tell where they belong.
#pragma once

#include <cstdint>
#include <cstring>
#include <string>

#include "common/mapping.h"

namespace kvloft {

// What an engine process fills its allocation from.
inline constexpr uint64_t kEngineSeed = 1;

// No eight aligned bytes repeat, within a pattern or between two. `size_bytes` is a multiple of 8.
inline std::string Pattern(uint64_t seed, uint64_t size_bytes) {
  std::string bytes(size_bytes, '\0');
  char* data = bytes.data();
  for (uint64_t at = 0; at < size_bytes; at += sizeof(uint64_t)) {
    const uint64_t word = ((seed << 40) + at) * 0x9e3779b97f4a7c15;
    std::memcpy(data + at, &word, sizeof word);
  }
  return bytes;
}

inline Bytes BytesOf(std::string& text) {
  return {reinterpret_cast<std::byte*>(text.data()), text.size()};
}

}  // namespace kvloft
