#include "bench/content.h"

#include <cstdint>
#include <cstring>

namespace kvloft::bench {
namespace {

constexpr size_t kWordBytes = sizeof(uint64_t);

struct Sequence {
  explicit Sequence(const Key& key) {
    std::memcpy(&word, key.bytes.data(), kWordBytes);
    std::memcpy(&step, key.bytes.data() + kWordBytes, kWordBytes);
    step |= 1;
  }

  uint64_t word = 0;
  uint64_t step = 0;
};

}  // namespace

void FillContent(const Key& key, Bytes chunk) {
  auto [word, step] = Sequence(key);
  const size_t words = chunk.size() / kWordBytes;
  for (size_t i = 0; i < words; ++i, word += step) {
    std::memcpy(chunk.data() + i * kWordBytes, &word, kWordBytes);
  }
  const uint64_t last = word;
  std::memcpy(chunk.data() + words * kWordBytes, &last, chunk.size() % kWordBytes);
}

bool HasContent(const Key& key, ConstBytes chunk) {
  auto [word, step] = Sequence(key);
  const size_t words = chunk.size() / kWordBytes;
  uint64_t differences = 0;
  for (size_t i = 0; i < words; ++i, word += step) {
    uint64_t found = 0;
    std::memcpy(&found, chunk.data() + i * kWordBytes, kWordBytes);
    differences |= found ^ word;
  }
  const uint64_t last = word;
  return differences == 0 &&
         std::memcmp(chunk.data() + words * kWordBytes, &last, chunk.size() % kWordBytes) == 0;
}

}  // namespace kvloft::bench
