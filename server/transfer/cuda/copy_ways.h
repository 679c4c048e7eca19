// The ways to have the driver copy, and which of them suits a shape of piece. It is plain logic on
// values, and never calls CUDA.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "absl/strings/string_view.h"
#include "common/size.h"

namespace kvloft {

enum class CopyWay : uint8_t {
  kBatch,         // An entry of cuMemcpyBatchAsync for each piece.
  kStridedBatch,  // An entry of cuMemcpy3DBatchAsync for each run of evenly spaced pieces.
  kTwoD,          // A cuMemcpy2DAsync for each such run.
  kSingle,        // A call for each piece. Every other way falls back to this one.
};

inline constexpr std::array kCopyWays = {CopyWay::kBatch, CopyWay::kStridedBatch, CopyWay::kTwoD,
                                         CopyWay::kSingle};

// A value for each way.
template <typename T>
struct ByWay {
  constexpr T& operator[](CopyWay way) { return values[static_cast<size_t>(way)]; }
  constexpr const T& operator[](CopyWay way) const { return values[static_cast<size_t>(way)]; }

  std::array<T, kCopyWays.size()> values{};
};

// The setting gpu-copy and the status use these names.
inline constexpr ByWay<absl::string_view> kCopyWayNames{{"batch", "strided-batch", "2d", "single"}};

constexpr bool IsStrided(CopyWay way) {
  return way == CopyWay::kStridedBatch || way == CopyWay::kTwoD;
}

// What was measured in one direction, with pieces of one size.
struct CopySpeeds {
  // A run of rows is taken to be as quick as the longest of these that it reaches.
  static constexpr std::array<uint64_t, 4> kRowCounts = {1, 2, 4, 16};

  uint64_t row_bytes = 0;  // It is 0 if nothing was measured.
  // It is indexed like kRowCounts. A way that was not timed has 0.
  std::array<ByWay<double>, kRowCounts.size()> bytes_per_second{};
};

// Chooses the way for each shape, on one GPU and in one direction.
struct CopyChoices {
  // We assume that the cost of an entry is negligible from this size on.
  static constexpr uint64_t kLargePieceBytes = 256 * kKiB;
  // Sizes between two powers of two share a measurement. So do all under 1 KiB, and all large ones.
  static constexpr size_t kSizeClasses = 10;
  static size_t SizeClassOf(uint64_t row_bytes);

  // Returns the way for `rows` evenly spaced pieces. If it is not strided, it is also the way for
  // each of them alone.
  CopyWay WayFor(uint64_t row_bytes, uint64_t rows) const;
  // Returns what was measured for that shape.
  const ByWay<double>& SpeedsFor(uint64_t row_bytes, uint64_t rows) const;
  bool Allows(CopyWay way) const;

  bool batches = false;  // Whether the driver and the GPU can take batch calls.
  uint64_t max_pitch_bytes = 0;
  // If it is set, every piece that can go this way does. The others go in a batch only if this is
  // kStridedBatch, and otherwise by single calls.
  std::optional<CopyWay> forced;
  ByWay<bool> disabled;
  std::array<CopySpeeds, kSizeClasses> speeds{};
};

}  // namespace kvloft
