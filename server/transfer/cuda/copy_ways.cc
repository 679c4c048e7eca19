#include "server/transfer/cuda/copy_ways.h"

#include <algorithm>
#include <bit>

namespace kvloft {
namespace {

// Plain entries under this size are reported to reach a fraction of the link's speed, so by default
// such pieces become rows wherever they can. Larger ones need many rows for that.
constexpr uint64_t kSmallPieceBytes = 64 * kKiB;
constexpr uint64_t kManyRows = 16;
// A default gives way only to one that is this many times as quick, so that noise decides nothing.
constexpr double kClearMargin = 1.25;

// Returns the default for two or more rows. `plain` is the way for one.
CopyWay DefaultWay(const CopyChoices& choices, uint64_t row_bytes, uint64_t rows, CopyWay plain) {
  const bool many = rows >= kManyRows && row_bytes < CopyChoices::kLargePieceBytes;
  const bool calls_each = plain == CopyWay::kSingle;
  if (choices.Allows(CopyWay::kStridedBatch) &&
      (many || calls_each || row_bytes < kSmallPieceBytes)) {
    return CopyWay::kStridedBatch;
  }
  return choices.Allows(CopyWay::kTwoD) && (many || calls_each) ? CopyWay::kTwoD : plain;
}

}  // namespace

size_t CopyChoices::SizeClassOf(uint64_t row_bytes) {
  static_assert(std::bit_width(kLargePieceBytes / kKiB) == kSizeClasses - 1);
  return std::bit_width(std::min(row_bytes, kLargePieceBytes) / kKiB);
}

const ByWay<double>& CopyChoices::SpeedsFor(uint64_t row_bytes, uint64_t rows) const {
  size_t index = CopySpeeds::kRowCounts.size() - 1;
  while (index > 0 && rows < CopySpeeds::kRowCounts[index]) --index;
  return speeds[SizeClassOf(row_bytes)].bytes_per_second[index];
}

bool CopyChoices::Allows(CopyWay way) const {
  if (way == CopyWay::kSingle) return true;
  if (disabled[way] || (!batches && way != CopyWay::kTwoD)) return false;
  return !forced || way == *forced || (way == CopyWay::kBatch && *forced == CopyWay::kStridedBatch);
}

CopyWay CopyChoices::WayFor(uint64_t row_bytes, uint64_t rows) const {
  const ByWay<double>& speed = SpeedsFor(row_bytes, rows);
  const bool batch_is_quick = speed[CopyWay::kSingle] <= kClearMargin * speed[CopyWay::kBatch];
  const CopyWay plain =
      Allows(CopyWay::kBatch) && batch_is_quick ? CopyWay::kBatch : CopyWay::kSingle;
  if (rows == 1) return plain;
  if (forced) return Allows(*forced) ? *forced : plain;
  const CopyWay usual = DefaultWay(*this, row_bytes, rows, plain);
  CopyWay quickest = plain;
  for (const CopyWay way : {CopyWay::kStridedBatch, CopyWay::kTwoD}) {
    if (Allows(way) && speed[way] > speed[quickest]) quickest = way;
  }
  return speed[quickest] > kClearMargin * speed[usual] ? quickest : usual;
}

}  // namespace kvloft
