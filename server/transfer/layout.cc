#include "server/transfer/layout.h"

#include <algorithm>

#include "absl/numeric/int128.h"
#include "common/status.h"

namespace kvloft {
namespace {

constexpr uint64_t kMaxRangesPerChunk = uint64_t{1} << 20;

void Append(std::vector<CopyRange>& ranges, const CopyRange& range) {
  if (!ranges.empty()) {
    CopyRange& last = ranges.back();
    if (last.rows == 1 && last.region == range.region &&
        last.host + last.size_bytes == range.host &&
        last.region_offset_bytes + last.size_bytes == range.region_offset_bytes) {
      last.size_bytes += range.size_bytes;
      return;
    }
  }
  ranges.push_back(range);
}

// Finds offsets within a chunk that is split over several spans. The offsets must ascend, so that
// one pass serves them all.
class ChunkCursor {
 public:
  explicit ChunkCursor(absl::Span<const Bytes> chunk) : span_(chunk.begin()) {}

  // Returns the bytes from this offset to the end of its span.
  Bytes BytesFrom(uint64_t in_chunk) {
    while (in_chunk >= span_offset_bytes_ + span_->size()) span_offset_bytes_ += (span_++)->size();
    return span_->subspan(in_chunk - span_offset_bytes_);
  }

  // Appends the ranges that copy `size_bytes` contiguous bytes, cut where spans end.
  void Cut(uint32_t region, uint64_t in_region, uint64_t in_chunk, uint64_t size_bytes,
           std::vector<CopyRange>& ranges) {
    for (uint64_t at = 0; at < size_bytes;) {
      const Bytes host = BytesFrom(in_chunk + at).subspan(0, size_bytes - at);
      Append(ranges, {region, in_region + at, host.data(), host.size()});
      at += host.size();
    }
  }

 private:
  const Bytes* span_;
  uint64_t span_offset_bytes_ = 0;
};

}  // namespace

absl::StatusOr<Layout> Layout::Create(const LayoutSpec& spec, uint64_t chunk_bytes,
                                      absl::Span<const uint64_t> region_sizes) {
  if (spec.blocks_per_chunk == 0 || chunk_bytes % spec.blocks_per_chunk != 0) {
    return InvalidArgument("blocks_per_chunk is ", spec.blocks_per_chunk,
                           ", which does not divide the chunk's ", chunk_bytes, " bytes");
  }
  if (spec.block_count == 0) return InvalidArgument("block_count is 0; it must be at least 1");
  Layout layout;
  layout.blocks_per_chunk_ = spec.blocks_per_chunk;
  layout.block_count_ = spec.block_count;
  layout.part_bytes_ = chunk_bytes / spec.blocks_per_chunk;
  for (size_t i = 0; i < spec.pieces.size(); ++i) {
    KVLOFT_RETURN_IF_ERROR(
        WithContext(absl::StrCat("piece ", i), layout.AddPiece(spec.pieces[i], region_sizes)));
  }
  KVLOFT_RETURN_IF_ERROR(layout.SortAndMerge());
  if (layout.runs_.size() * spec.blocks_per_chunk > kMaxRangesPerChunk) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "a chunk falls into more than ", kMaxRangesPerChunk, " pieces; use smaller chunks"));
  }
  for (const Run& run : layout.runs_) {
    layout.share_bytes_ += run.size_bytes;
    if (layout.rows_.empty() || !layout.rows_.back().Extend(run)) layout.rows_.push_back({run});
  }
  return layout;
}

absl::Status Layout::AddPiece(const PieceSpec& piece, absl::Span<const uint64_t> region_sizes) {
  const uint32_t repeat = std::max(piece.repeat, 1U);
  if (piece.region >= region_sizes.size()) {
    return InvalidArgument("it names region ", piece.region, " of ", region_sizes.size());
  }
  if (piece.size_bytes == 0) return InvalidArgument("its size is 0");
  if (runs_.size() + repeat > kMaxPieces) {
    return absl::ResourceExhaustedError(
        absl::StrCat("a layout has at most ", kMaxPieces, " pieces, counting their repeats"));
  }
  // With 128-bit arithmetic, nothing that a client sends can overflow.
  const absl::uint128 size_bytes = piece.size_bytes;
  const absl::uint128 last_repeat = repeat - 1;
  const absl::uint128 last_block = block_count_ - 1;
  if (size_bytes + piece.offset_bytes + last_block * piece.block_stride_bytes +
          last_repeat * piece.repeat_stride_bytes >
      region_sizes[piece.region]) {
    return InvalidArgument("in block ", block_count_ - 1, " it runs past the end of region ",
                           piece.region, ", which has ", region_sizes[piece.region], " bytes");
  }
  if (size_bytes + piece.part_offset_bytes + last_repeat * piece.part_stride_bytes > part_bytes_) {
    return InvalidArgument("it runs past a block's ", part_bytes_, " bytes of the chunk");
  }
  if (block_count_ > 1 && piece.block_stride_bytes < piece.size_bytes) {
    return InvalidArgument("its block stride is less than its size, so blocks would overlap");
  }
  for (uint64_t i = 0; i < repeat; ++i) {
    runs_.push_back({.part_offset_bytes = piece.part_offset_bytes + i * piece.part_stride_bytes,
                     .size_bytes = piece.size_bytes,
                     .offset_bytes = piece.offset_bytes + i * piece.repeat_stride_bytes,
                     .block_stride_bytes = piece.block_stride_bytes,
                     .region = piece.region,
                     .load_only = piece.load_only});
  }
  return absl::OkStatus();
}

absl::Status Layout::SortAndMerge() {
  std::ranges::sort(runs_, {}, &Run::part_offset_bytes);
  std::vector<Run> merged;
  for (const Run& run : runs_) {
    if (!merged.empty()) {
      Run& last = merged.back();
      const uint64_t last_end = last.part_offset_bytes + last.size_bytes;
      if (run.part_offset_bytes < last_end) {
        return InvalidArgument("two pieces overlap at byte ", run.part_offset_bytes, " of a block");
      }
      if (run.part_offset_bytes == last_end && run.region == last.region &&
          run.offset_bytes == last.offset_bytes + last.size_bytes &&
          run.block_stride_bytes == last.block_stride_bytes && run.load_only == last.load_only) {
        last.size_bytes += run.size_bytes;
        continue;
      }
    }
    merged.push_back(run);
  }
  runs_ = std::move(merged);
  return absl::OkStatus();
}

bool Layout::Rows::Extend(const Run& run) {
  const uint64_t last_offset_bytes = first.offset_bytes + (count - 1) * region_pitch_bytes;
  const uint64_t last_part_offset_bytes = first.part_offset_bytes + (count - 1) * part_pitch_bytes;
  const bool below = !across_regions && run.region == first.region &&
                     run.offset_bytes >= last_offset_bytes + first.size_bytes;
  const bool beside = run.region == first.region + count && run.offset_bytes == last_offset_bytes;
  if ((!below && !beside) || run.size_bytes != first.size_bytes ||
      run.block_stride_bytes != first.block_stride_bytes || run.load_only != first.load_only) {
    return false;
  }
  const uint64_t region_step = run.offset_bytes - last_offset_bytes;
  const uint64_t part_step = run.part_offset_bytes - last_part_offset_bytes;
  if (count > 1 && (region_step != region_pitch_bytes || part_step != part_pitch_bytes)) {
    return false;
  }
  *this = {first, count + 1, region_step, part_step, beside};
  return true;
}

absl::Status Layout::CheckTiling(absl::Span<const Layout* const> slices) {
  std::vector<std::pair<uint64_t, uint64_t>> stretches;
  for (const Layout* slice : slices) {
    if (slice->blocks_per_chunk_ != slices.front()->blocks_per_chunk_) {
      return InvalidArgument("the slices differ in blocks_per_chunk");
    }
    for (const Run& run : slice->runs_) {
      if (!run.load_only) stretches.emplace_back(run.part_offset_bytes, run.size_bytes);
    }
  }
  std::ranges::sort(stretches);
  stretches.emplace_back(slices.front()->part_bytes_, 0);
  uint64_t covered_bytes = 0;
  for (const auto& [offset_bytes, size_bytes] : stretches) {
    if (offset_bytes < covered_bytes) {
      return InvalidArgument("two slices write byte ", offset_bytes,
                             " of a block; mark replicated pieces load_only on all ranks but one");
    }
    if (offset_bytes > covered_bytes) {
      return InvalidArgument("no slice writes byte ", covered_bytes,
                             " of a block; set slices to the number of ranks that write");
    }
    covered_bytes += size_bytes;
  }
  return absl::OkStatus();
}

void Layout::Plan(Direction direction, absl::Span<const int32_t> blocks,
                  absl::Span<const Bytes> chunk, std::vector<CopyRange>& ranges) const {
  ChunkCursor cursor(chunk);
  for (size_t index = 0; index < blocks.size(); ++index) {
    if (blocks[index] < 0) continue;
    for (const Run& run : runs_) {
      if (run.load_only && direction == Direction::kFromEngine) continue;
      cursor.Cut(run.region, run.offset_bytes + blocks[index] * run.block_stride_bytes,
                 index * part_bytes_ + run.part_offset_bytes, run.size_bytes, ranges);
    }
  }
}

void Layout::PlanRows(Direction direction, absl::Span<const int32_t> blocks,
                      absl::Span<const Bytes> chunk, std::vector<CopyRange>& ranges) const {
  ChunkCursor cursor(chunk);
  for (size_t index = 0; index < blocks.size(); ++index) {
    if (blocks[index] < 0) continue;
    for (const auto& [run, count, region_pitch_bytes, part_pitch_bytes, across_regions] : rows_) {
      if (run.load_only && direction == Direction::kFromEngine) continue;
      uint32_t region = run.region;
      uint64_t in_chunk = index * part_bytes_ + run.part_offset_bytes;
      uint64_t in_region = run.offset_bytes + blocks[index] * run.block_stride_bytes;
      for (uint64_t left = count, rows = 0; left > 0; left -= rows) {
        const Bytes host = cursor.BytesFrom(in_chunk);
        rows =
            std::max<uint64_t>(RowsWithin(host.size(), left, run.size_bytes, part_pitch_bytes), 1);
        if (rows == 1) {
          cursor.Cut(region, in_region, in_chunk, run.size_bytes, ranges);
        } else {
          ranges.push_back({region, in_region, host.data(), run.size_bytes, rows,
                            region_pitch_bytes, part_pitch_bytes, across_regions});
        }
        if (across_regions) region += rows;
        in_chunk += rows * part_pitch_bytes;
        in_region += rows * region_pitch_bytes;
      }
    }
  }
}

}  // namespace kvloft
