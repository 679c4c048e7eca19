#include "common/streaming_copy.h"

#include <cstdint>
#include <cstring>

// The sanitizers do not see non-temporal stores.
#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
#include <immintrin.h>

namespace kvloft {
namespace {

constexpr size_t kLineBytes = 64;
constexpr size_t kMinStreamedBytes = 1024;

__attribute__((target("avx2"))) void StreamLines(std::byte* to, const std::byte* from,
                                                 size_t size_bytes) {
  auto* target = reinterpret_cast<__m256i*>(to);
  const auto* source = reinterpret_cast<const __m256i*>(from);
  for (size_t i = 0; i < size_bytes / sizeof(__m256i); i += 2) {
    const __m256i low = _mm256_loadu_si256(source + i);
    const __m256i high = _mm256_loadu_si256(source + i + 1);
    _mm256_stream_si256(target + i, low);
    _mm256_stream_si256(target + i + 1, high);
  }
}

}  // namespace

void StreamingCopy(std::byte* to, const std::byte* from, size_t size_bytes) {
  if (size_bytes < kMinStreamedBytes || !__builtin_cpu_supports("avx2")) {
    std::memcpy(to, from, size_bytes);
    return;
  }
  const size_t head_bytes = -reinterpret_cast<uintptr_t>(to) % kLineBytes;
  const size_t tail_start = size_bytes - (size_bytes - head_bytes) % kLineBytes;
  std::memcpy(to, from, head_bytes);
  StreamLines(to + head_bytes, from + head_bytes, tail_start - head_bytes);
  std::memcpy(to + tail_start, from + tail_start, size_bytes - tail_start);
}

void FinishStreamingCopies() { _mm_sfence(); }

}  // namespace kvloft
#else
namespace kvloft {

void StreamingCopy(std::byte* to, const std::byte* from, size_t size_bytes) {
  std::memcpy(to, from, size_bytes);
}

void FinishStreamingCopies() {}

}  // namespace kvloft
#endif
