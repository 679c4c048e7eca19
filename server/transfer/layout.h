// Maps the bytes of a rank's memory to the bytes of a chunk. A Layout is immutable, so any thread
// may call it.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "common/mapping.h"
#include "server/transfer/engine_memory.h"

namespace kvloft {

// These mirror the messages Piece and Layout, which kvloft.proto explains.
struct PieceSpec {
  uint32_t region = 0;
  uint64_t offset_bytes = 0;
  uint64_t block_stride_bytes = 0;
  uint64_t size_bytes = 0;
  uint64_t part_offset_bytes = 0;
  uint32_t repeat = 1;
  uint64_t repeat_stride_bytes = 0;
  uint64_t part_stride_bytes = 0;
  bool load_only = false;
};

struct LayoutSpec {
  uint32_t blocks_per_chunk = 1;
  uint32_t block_count = 0;
  std::vector<PieceSpec> pieces;
};

class Layout {
 public:
  static constexpr uint64_t kMaxPieces = 65536;  // Each repeat counts as a piece.

  // Fails unless every piece of every block lies inside its region and its part of the chunk.
  static absl::StatusOr<Layout> Create(const LayoutSpec& spec, uint64_t chunk_bytes,
                                       absl::Span<const uint64_t> region_sizes);

  // Checks that the stores of these ranks, all for one group, write each byte of a chunk exactly
  // once.
  static absl::Status CheckTiling(absl::Span<const Layout* const> slices);

  uint32_t blocks_per_chunk() const { return blocks_per_chunk_; }
  uint32_t block_count() const { return block_count_; }
  // A part is one block's bytes in the chunk. The share is how many of those bytes this rank has.
  uint64_t part_bytes() const { return part_bytes_; }
  uint64_t share_bytes() const { return share_bytes_; }

  // Appends the copies for one chunk, whose bytes are the spans of `chunk`. Copies that are
  // adjacent on both sides are merged. `blocks` has blocks_per_chunk() ids below block_count(), and
  // negative ones are skipped.
  void Plan(Direction direction, absl::Span<const int32_t> blocks, absl::Span<const Bytes> chunk,
            std::vector<CopyRange>& ranges) const;
  // Plans the same bytes for DMA: a block's evenly spaced pieces, such as its layers, become the
  // rows of one range.
  void PlanRows(Direction direction, absl::Span<const int32_t> blocks,
                absl::Span<const Bytes> chunk, std::vector<CopyRange>& ranges) const;

 private:
  struct Run {
    uint64_t part_offset_bytes;
    uint64_t size_bytes;
    uint64_t offset_bytes;
    uint64_t block_stride_bytes;
    uint32_t region;
    bool load_only;
  };
  // Consecutive entries of `runs_` that differ only in position, and by constant steps.
  struct Rows {
    Run first;
    uint64_t count = 1;
    uint64_t region_pitch_bytes = 0;
    uint64_t part_pitch_bytes = 0;
    bool across_regions = false;  // It has the same meaning as in CopyRange.

    // Adds `run` if it is the next row. Otherwise it changes nothing and returns false.
    bool Extend(const Run& run);
  };

  Layout() = default;
  absl::Status AddPiece(const PieceSpec& piece, absl::Span<const uint64_t> region_sizes);
  absl::Status SortAndMerge();

  uint32_t blocks_per_chunk_ = 0;
  uint32_t block_count_ = 0;
  uint64_t part_bytes_ = 0;
  uint64_t share_bytes_ = 0;
  std::vector<Run> runs_;   // They are sorted by position in the chunk, and never overlap there.
  std::vector<Rows> rows_;  // They cover the same bytes as `runs_`, in the same order.
};

}  // namespace kvloft
