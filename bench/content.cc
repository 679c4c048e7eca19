#include "bench/content.h"

#include <cstdint>
#include <cstring>

namespace kvloft::bench {
namespace {

constexpr size_t kWordBytes = sizeof(uint64_t);

struct Sequence {
  Sequence(const Key& key, uint64_t offset_bytes) {
    std::memcpy(&word, key.bytes.data(), kWordBytes);
    std::memcpy(&step, key.bytes.data() + kWordBytes, kWordBytes);
    step |= 1;
    word += offset_bytes / kWordBytes * step;
  }

  uint64_t word = 0;
  uint64_t step = 0;
};

}  // namespace

void FillContent(const Key& key, Bytes part, uint64_t offset_bytes) {
  auto [word, step] = Sequence(key, offset_bytes);
  const size_t words = part.size() / kWordBytes;
  for (size_t i = 0; i < words; ++i, word += step) {
    std::memcpy(part.data() + i * kWordBytes, &word, kWordBytes);
  }
  const uint64_t last = word;
  std::memcpy(part.data() + words * kWordBytes, &last, part.size() % kWordBytes);
}

bool HasContent(const Key& key, ConstBytes part, uint64_t offset_bytes) {
  auto [word, step] = Sequence(key, offset_bytes);
  const size_t words = part.size() / kWordBytes;
  uint64_t differences = 0;
  for (size_t i = 0; i < words; ++i, word += step) {
    uint64_t found = 0;
    std::memcpy(&found, part.data() + i * kWordBytes, kWordBytes);
    differences |= found ^ word;
  }
  const uint64_t last = word;
  return differences == 0 &&
         std::memcmp(part.data() + words * kWordBytes, &last, part.size() % kWordBytes) == 0;
}

}  // namespace kvloft::bench
