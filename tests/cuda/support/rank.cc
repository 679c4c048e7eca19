#include "tests/cuda/support/rank.h"

#include "absl/strings/str_cat.h"
#include "tests/cuda/support/pattern.h"

namespace kvloft {
namespace {

constexpr uint64_t kMarginBytes = 512;

testing::AssertionResult Moved(client::Transfer transfer, uint32_t chunks, const char* what) {
  const absl::StatusOr<uint32_t> count = transfer.Wait();
  if (count.ok() && *count == chunks) return testing::AssertionSuccess();
  return testing::AssertionFailure() << what << " moved " << count.value_or(0) << " of " << chunks
                                     << " chunks: " << count.status() << " " << transfer.reason();
}

}  // namespace

Shape Shape::CrossLayer() {
  constexpr uint64_t kBlockBytes = kLayers * kLayerBytes;
  const client::Piece piece{.block_stride_bytes = kBlockBytes, .size_bytes = kBlockBytes};
  return {{kBlockCount * kBlockBytes + 2 * kMarginBytes},
          {{0, kMarginBytes, kBlockCount * kBlockBytes}},
          {{kBlocksPerChunk, kBlockCount, {piece}}}};
}

Shape Shape::PerLayer(uint32_t rank, uint32_t ranks) {
  const uint64_t share_bytes = kLayerBytes / ranks;
  const uint64_t spacing_bytes = kBlockCount * share_bytes + kMarginBytes;
  Shape shape{{kLayers * spacing_bytes}, {}, {{kBlocksPerChunk, kBlockCount, {}}}};
  for (uint32_t layer = 0; layer < kLayers; ++layer) {
    shape.regions.push_back({0, layer * spacing_bytes + kMarginBytes, kBlockCount * share_bytes});
    shape.layouts[0].pieces.push_back(
        {.region = layer,
         .block_stride_bytes = share_bytes,
         .size_bytes = share_bytes,
         .part_offset_bytes = layer * kLayerBytes + rank * share_bytes});
  }
  return shape;
}

Shape Shape::LayersApart() {
  Shape shape = PerLayer();
  shape.allocation_sizes.assign(kLayers, 2 * kMiB);  // The driver packs smaller ones together.
  for (uint32_t layer = 0; layer < kLayers; ++layer) {
    shape.regions[layer] = {layer, kMarginBytes, kBlockCount * kLayerBytes};
  }
  return shape;
}

std::string ChunksOf(uint64_t seed, uint32_t count) { return Pattern(seed, count * kChunkBytes); }

std::vector<int32_t> ScatteredBlocks(uint32_t chunks, int32_t first) {
  std::vector<int32_t> blocks(chunks * kBlocksPerChunk);
  for (size_t i = 0; i < blocks.size(); ++i) blocks[i] = (first + i * 37) % kBlockCount;
  return blocks;
}

std::vector<Key> KeysOf(uint64_t seed, uint32_t count) {
  std::vector<Key> keys(count);
  for (uint32_t i = 0; i < count; ++i) keys[i] = Key::Digest(absl::StrCat(seed, "/", i));
  return keys;
}

Rank::Rank(const CudaDriver& cuda, int ordinal, Shape shape)
    : device_(cuda.devices.at(ordinal)), shape_(std::move(shape)) {
  for (const uint64_t size_bytes : shape_.allocation_sizes) {
    buffers_.push_back(Must(CudaBuffer::Allocate(cuda, device_, size_bytes)));
  }
  Forget();
}

std::vector<client::Region> Rank::regions() const {
  std::vector<client::Region> regions;
  regions.reserve(shape_.regions.size());
  for (const Shape::Region& region : shape_.regions) {
    regions.emplace_back(client::CudaRegion{buffers_[region.allocation]->handle(),
                                            device_.uuid.bytes, region.offset_bytes,
                                            region.size_bytes});
  }
  return regions;
}

void Rank::Expect(const std::string& chunks, const std::vector<int32_t>& blocks, size_t group) {
  const uint64_t part_bytes = chunks.size() / blocks.size();
  for (size_t part = 0; part < blocks.size(); ++part) {
    if (blocks[part] < 0) continue;
    for (const client::Piece& piece : shape_.layouts[group].pieces) {
      const Shape::Region& region = shape_.regions[piece.region];
      const uint64_t to =
          region.offset_bytes + piece.offset_bytes + blocks[part] * piece.block_stride_bytes;
      const uint64_t from = part * part_bytes + piece.part_offset_bytes;
      for (uint32_t i = 0; i < piece.repeat; ++i) {
        chunks.copy(&images_[region.allocation].at(to + i * piece.repeat_stride_bytes),
                    piece.size_bytes, from + i * piece.part_stride_bytes);
      }
    }
  }
}

void Rank::Compute(const std::string& chunks, const std::vector<int32_t>& blocks, size_t group) {
  Expect(chunks, blocks, group);
  Upload();
}

void Rank::Forget() {
  images_.clear();
  for (const uint64_t size_bytes : shape_.allocation_sizes) images_.emplace_back(size_bytes, '?');
  Upload();
}

void Rank::Upload() {
  for (size_t i = 0; i < images_.size(); ++i) ASSERT_OK(buffers_[i]->Write(BytesOf(images_[i])));
}

testing::AssertionResult Rank::HoldsWhatIsExpected() const {
  for (size_t i = 0; i < images_.size(); ++i) {
    std::string held(images_[i].size(), '\0');
    const absl::Status read = buffers_[i]->Read(BytesOf(held));
    if (!read.ok()) return testing::AssertionFailure() << read;
    if (held == images_[i]) continue;
    return testing::AssertionFailure()
           << "allocation " << i << " differs from byte "
           << std::mismatch(held.begin(), held.end(), images_[i].begin()).first - held.begin();
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult Rank::RoundTrip(const client::Cache& cache, const client::Memory& memory,
                                         uint64_t seed, uint32_t chunks) {
  const std::vector<Key> keys = KeysOf(seed, chunks);
  const std::string bytes = ChunksOf(seed, chunks);
  const std::vector<int32_t> from = ScatteredBlocks(chunks, 3);
  const std::vector<int32_t> to = ScatteredBlocks(chunks, 20);
  Compute(bytes, from);
  if (auto stored = Moved(cache.Store(keys, memory, {from}), chunks, "the store"); !stored) {
    return stored;
  }
  // A mistake that the load undoes would otherwise pass.
  std::string held;
  for (const std::string& chunk : Must(cache.Get(keys))) held += chunk;
  if (held != bytes) return testing::AssertionFailure() << "the pool holds other bytes";
  Forget();
  Expect(bytes, to);
  auto loaded = Moved(Must(cache.Lookup(keys)).Load(memory, {to}), chunks, "the load");
  return loaded ? HoldsWhatIsExpected() : loaded;
}

}  // namespace kvloft
