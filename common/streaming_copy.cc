#include "common/streaming_copy.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>

// The sanitizers do not see non-temporal stores.
#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
#define KVLOFT_STREAMS
#include <immintrin.h>
#endif

namespace kvloft {
namespace {

constexpr size_t kLineBytes = 64;
constexpr size_t kShownBytes = 4096;

// Both take whole lines, and a destination that begins with one.
#ifdef KVLOFT_STREAMS
bool CanStream() { return __builtin_cpu_supports("avx2") != 0; }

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

// Fetches ahead, so that memory stays busy while the caller reads what is kept.
__attribute__((target("avx2"))) void StreamAndKeepLines(std::byte* to, const std::byte* from,
                                                        size_t size_bytes, std::byte* kept) {
  constexpr uintptr_t kAheadBytes = 2048;
  auto* target = reinterpret_cast<__m256i*>(to);
  auto* keeper = reinterpret_cast<__m256i*>(kept);
  const auto* source = reinterpret_cast<const __m256i*>(from);
  for (size_t i = 0; i < size_bytes / sizeof(__m256i); i += 2) {
    __builtin_prefetch(
        reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(source + i) + kAheadBytes));
    const __m256i low = _mm256_loadu_si256(source + i);
    const __m256i high = _mm256_loadu_si256(source + i + 1);
    _mm256_stream_si256(target + i, low);
    _mm256_stream_si256(target + i + 1, high);
    _mm256_store_si256(keeper + i, low);
    _mm256_store_si256(keeper + i + 1, high);
  }
}
#else
bool CanStream() { return false; }
void StreamLines(std::byte* /*to*/, const std::byte* /*from*/, size_t /*size_bytes*/) {}
void StreamAndKeepLines(std::byte* /*to*/, const std::byte* /*from*/, size_t /*size_bytes*/,
                        std::byte* /*kept*/) {}
#endif

// The part of a copy that is streamed, which may be empty.
struct StreamedPart {
  StreamedPart(const std::byte* to, size_t size_bytes) {
    constexpr size_t kMinStreamedBytes = 1024;
    if (size_bytes < kMinStreamedBytes || !CanStream()) return;
    start = -reinterpret_cast<uintptr_t>(to) % kLineBytes;
    end = size_bytes - (size_bytes - start) % kLineBytes;
  }

  size_t start = 0;
  size_t end = 0;
};

void CopyThenShow(std::byte* to, const std::byte* from, size_t size_bytes,
                  absl::FunctionRef<void(ConstBytes)> show) {
  constexpr size_t kCachedBytes = 16 * kShownBytes;
  for (size_t at = 0; at < size_bytes; at += kCachedBytes) {
    const size_t step_bytes = std::min(kCachedBytes, size_bytes - at);
    std::memcpy(to + at, from + at, step_bytes);
    show({to + at, step_bytes});
  }
}

}  // namespace

void StreamingCopy(std::byte* to, const std::byte* from, size_t size_bytes) {
  const auto [start, end] = StreamedPart(to, size_bytes);
  std::memcpy(to, from, start);
  if (start < end) StreamLines(to + start, from + start, end - start);
  std::memcpy(to + end, from + end, size_bytes - end);
}

// The source is read once, since its owner may change it at any time.
void StreamingCopy(std::byte* to, const std::byte* from, size_t size_bytes,
                   absl::FunctionRef<void(ConstBytes)> show) {
  const auto [start, end] = StreamedPart(to, size_bytes);
  CopyThenShow(to, from, start, show);
  alignas(kLineBytes) std::array<std::byte, kShownBytes> kept;
  for (size_t at = start; at < end; at += kShownBytes) {
    const size_t step_bytes = std::min(kShownBytes, end - at);
    StreamAndKeepLines(to + at, from + at, step_bytes, kept.data());
    show({kept.data(), step_bytes});
  }
  CopyThenShow(to + end, from + end, size_bytes - end, show);
}

void FinishStreamingCopies() {
#ifdef KVLOFT_STREAMS
  _mm_sfence();
#endif
}

}  // namespace kvloft
