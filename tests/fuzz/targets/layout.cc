// Layouts as clients send them. A plan must name exactly the bytes that the pieces describe, all of
// them inside the client's regions.

#include "server/transfer/layout.h"

#include <array>
#include <optional>

#include "absl/numeric/int128.h"
#include "server/core/chunk.h"
#include "tests/fuzz/target.h"

namespace kvloft::fuzz {
namespace {

// A larger chunk's layout is only made, since plans are checked byte by byte.
constexpr uint64_t kMaxCheckedBytes = 512;

struct Shape {
  std::array<uint64_t, 2> region_sizes;
  uint32_t chunk_bytes;
  uint32_t blocks_per_chunk;
  uint32_t block_count;
  uint32_t first_extent_bytes;
};

struct Piece {
  uint64_t offset_bytes;
  uint64_t block_stride_bytes;
  uint64_t size_bytes;
  uint64_t part_offset_bytes;
  uint64_t repeat_stride_bytes;
  uint64_t part_stride_bytes;
  uint32_t repeat;
  uint16_t region;
  uint8_t load_only;
  uint8_t rank;
};

// For each byte of a chunk, its region and its offset there.
using Sources = std::vector<std::optional<std::pair<uint32_t, absl::uint128>>>;

Sources Described(const Shape& shape, const LayoutSpec& spec, Direction direction,
                  const std::vector<int32_t>& blocks) {
  Sources sources(shape.chunk_bytes);
  const uint64_t part_bytes = shape.chunk_bytes / shape.blocks_per_chunk;
  for (size_t part = 0; part < blocks.size(); ++part) {
    for (const PieceSpec& piece : spec.pieces) {
      if (blocks[part] < 0 || (piece.load_only && direction == Direction::kFromEngine)) continue;
      for (absl::uint128 i = 0; i < std::max(piece.repeat, 1U); ++i) {
        for (absl::uint128 byte = 0; byte < piece.size_bytes; ++byte) {
          const absl::uint128 at = piece.part_offset_bytes + i * piece.part_stride_bytes + byte;
          const absl::uint128 from = byte + piece.offset_bytes + i * piece.repeat_stride_bytes +
                                     absl::uint128(blocks[part]) * piece.block_stride_bytes;
          Require(at < part_bytes, "a piece lies inside its part");
          Require(piece.region < 2 && from < shape.region_sizes[piece.region],
                  "a piece lies inside its region");
          auto& source = sources[part * part_bytes + static_cast<uint64_t>(at)];
          Require(!source, "no two pieces overlap");
          source.emplace(piece.region, from);
        }
      }
    }
  }
  return sources;
}

Sources Planned(const Shape& shape, const Layout& layout, Direction direction,
                const std::vector<int32_t>& blocks) {
  // The chunk's second extent lies before its first.
  std::vector<std::byte> memory(shape.chunk_bytes);
  const size_t second_bytes = shape.chunk_bytes - 1 - shape.first_extent_bytes % shape.chunk_bytes;
  const std::array extents = {Bytes(memory).subspan(second_bytes),
                              Bytes(memory).first(second_bytes)};
  std::vector<CopyRange> ranges;
  layout.Plan(direction, blocks, extents, ranges);
  Sources sources(shape.chunk_bytes);
  for (const CopyRange& range : ranges) {
    for (uint64_t byte = 0; byte < range.size_bytes; ++byte) {
      const size_t at = range.host - memory.data() + byte;
      Require(at < memory.size(), "a copy lies inside the chunk");
      auto& source = sources[(at + extents[0].size()) % memory.size()];
      Require(!source, "no byte is copied twice");
      source.emplace(range.region, absl::uint128(range.region_offset_bytes) + byte);
    }
  }
  return sources;
}

void CheckPlans(const Shape& shape, const std::array<LayoutSpec, 2>& specs,
                const std::array<const Layout*, 2>& layouts) {
  std::vector<int32_t> blocks(shape.blocks_per_chunk);
  for (size_t part = 0; part < blocks.size(); ++part) {
    const int32_t last = std::min<uint32_t>(shape.block_count - 1, INT32_MAX);
    blocks[part] = std::array{last, -1, 0}[part % 3];
  }
  std::vector<int> writers(shape.chunk_bytes / shape.blocks_per_chunk);
  for (size_t rank = 0; rank < specs.size(); ++rank) {
    for (const Direction direction : {Direction::kToEngine, Direction::kFromEngine}) {
      const Sources described = Described(shape, specs[rank], direction, blocks);
      Require(Planned(shape, *layouts[rank], direction, blocks) == described,
              "the plan is what the pieces describe");
      if (direction == Direction::kToEngine) continue;
      for (size_t at = 0; at < writers.size(); ++at) writers[at] += described[at].has_value();
    }
  }
  Require(Layout::CheckTiling(layouts).ok() ==
              std::ranges::all_of(writers, [](int count) { return count == 1; }),
          "slices tile a chunk if and only if each byte has one writer");
}

bool Run(absl::string_view input) {
  const auto shape = Take<Shape>(input);
  if (shape.chunk_bytes == 0 || shape.chunk_bytes > kMaxChunkBytes) return false;
  std::array<LayoutSpec, 2> specs;
  specs.fill({shape.blocks_per_chunk, shape.block_count});
  while (!input.empty()) {
    const auto piece = Take<Piece>(input);
    specs[piece.rank % 2].pieces.push_back(
        {piece.region, piece.offset_bytes, piece.block_stride_bytes, piece.size_bytes,
         piece.part_offset_bytes, piece.repeat, piece.repeat_stride_bytes, piece.part_stride_bytes,
         piece.load_only != 0});
  }
  const auto first = Layout::Create(specs[0], shape.chunk_bytes, shape.region_sizes);
  const auto second = Layout::Create(specs[1], shape.chunk_bytes, shape.region_sizes);
  if (!first.ok() || !second.ok()) return false;
  if (shape.chunk_bytes <= kMaxCheckedBytes) CheckPlans(shape, specs, {&*first, &*second});
  return true;
}

std::vector<std::string> Seeds() {
  return {Packed(Shape{{256, 0}, 64, 1, 4, 20}, Piece{0, 64, 64}),
          Packed(Shape{{128, 128}, 96, 3, 8, 7}, Piece{0, 8, 8, 0, 64, 16, 2, 0, 0, 0},
                 Piece{0, 8, 8, 8, 64, 16, 2, 1, 0, 1}),
          Packed(Shape{{UINT64_MAX, 64}, 32, 2, 3, 0}, Piece{UINT64_MAX - 48, 16, 16},
                 Piece{0, 16, 8, 0, 0, 0, 1, 1, 1, 1}, Piece{8, 16, 8, 8, 0, 0, 1, 1, 1, 1})};
}

const bool registered = Register({"layout", Run, Seeds});

}  // namespace
}  // namespace kvloft::fuzz
