// Which bytes of a rank's memory are which bytes of a chunk. Immutable once made.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "common/mapping.h"
#include "server/transfer/engine_memory.h"

namespace kvloft {

// The messages Piece and Layout of kvloft.proto, which explains them.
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
  static constexpr uint64_t kMaxPieces = 65536;  // With their repeats.

  // Fails unless every piece of every block lies inside its region and its part of the chunk.
  static absl::StatusOr<Layout> Create(const LayoutSpec& spec, uint64_t chunk_bytes,
                                       absl::Span<const uint64_t> region_sizes);

  // Whether the stores of these ranks, all of one group, write each byte of a chunk exactly once.
  static absl::Status CheckTiling(absl::Span<const Layout* const> slices);

  uint32_t blocks_per_chunk() const { return blocks_per_chunk_; }
  uint32_t block_count() const { return block_count_; }
  // A block's bytes in the chunk, and how many of them this rank has.
  uint64_t part_bytes() const { return part_bytes_; }
  uint64_t share_bytes() const { return share_bytes_; }

  // Appends the copies for one chunk, which lies in `chunk`, merging those that are adjacent on
  // both sides. `blocks` has blocks_per_chunk() ids below block_count(); negative ones are skipped.
  void Plan(Direction direction, absl::Span<const int32_t> blocks, absl::Span<const Bytes> chunk,
            std::vector<CopyRange>& ranges) const;
  // The same bytes, with a block's evenly spaced pieces, such as its layers, as rows of one range.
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
  // Neighbours in runs_ that differ only in where they lie, and by even steps.
  struct Rows {
    Run first;
    uint64_t count = 1;
    uint64_t region_pitch_bytes = 0;
    uint64_t part_pitch_bytes = 0;
    bool across_regions = false;  // As in CopyRange.

    // False, with nothing changed, unless `run` is the next row.
    bool Extend(const Run& run);
  };

  Layout() = default;
  absl::Status AddPiece(const PieceSpec& piece, absl::Span<const uint64_t> region_sizes);
  absl::Status SortAndMerge();

  uint32_t blocks_per_chunk_ = 0;
  uint32_t block_count_ = 0;
  uint64_t part_bytes_ = 0;
  uint64_t share_bytes_ = 0;
  std::vector<Run> runs_;   // In the order of the chunk, and never overlapping there.
  std::vector<Rows> rows_;  // The same bytes in the same order.
};

}  // namespace kvloft
