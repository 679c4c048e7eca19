// One rank of an engine in the test's own process, with a host image of what its GPU should hold.
// The image follows the formula in kvloft.proto and shares no code with the daemon.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "client/cpp/client.h"
#include "common/cuda_buffer.h"
#include "common/size.h"
#include "tests/support/testing.h"

namespace kvloft {

// The tests' model.
inline constexpr uint32_t kLayers = 16;
inline constexpr uint64_t kLayerBytes = 4 * kKiB;  // Of one block.
inline constexpr uint32_t kBlocksPerChunk = 2;
inline constexpr uint64_t kChunkBytes = kBlocksPerChunk * kLayers * kLayerBytes;
inline constexpr uint32_t kBlockCount = 64;

struct Shape {
  struct Region {
    size_t allocation = 0;
    uint64_t offset_bytes = 0;
    uint64_t size_bytes = 0;
  };

  // A block's layers lie together, in a tensor that does not start its allocation.
  static Shape CrossLayer();
  // A tensor for each layer, evenly spaced in one allocation. Each of `ranks` has an equal share of
  // every layer.
  static Shape PerLayer(uint32_t rank = 0, uint32_t ranks = 1);
  // A tensor and an allocation for each layer.
  static Shape LayersApart();

  std::vector<uint64_t> allocation_sizes;
  std::vector<Region> regions;
  std::vector<client::Layout> layouts;
};

// The chunks of one group, joined.
std::string ChunksOf(uint64_t seed, uint32_t count);
// Distinct block ids for `chunks` chunks, no two of them neighbours in a row.
std::vector<int32_t> ScatteredBlocks(uint32_t chunks, int32_t first);
std::vector<Key> KeysOf(uint64_t seed, uint32_t count);

class Rank {
 public:
  Rank(const CudaDriver& cuda, int ordinal, Shape shape);

  std::vector<client::Region> regions() const;
  absl::StatusOr<client::Memory> Register(const client::Cache& cache) const {
    return cache.Register(regions(), shape_.layouts);
  }

  // Puts this rank's share of `chunks` into the image only.
  void Expect(const std::string& chunks, const std::vector<int32_t>& blocks, size_t group = 0);
  // The same, and onto the GPU.
  void Compute(const std::string& chunks, const std::vector<int32_t>& blocks, size_t group = 0);
  // Overwrites the image and the GPU with bytes that no chunk has.
  void Forget();
  // Compares all of every allocation, so a stray write shows too.
  testing::AssertionResult HoldsWhatIsExpected() const;

  // Stores a prompt, forgets it, and loads it into other blocks.
  testing::AssertionResult RoundTrip(const client::Cache& cache, const client::Memory& memory,
                                     uint64_t seed, uint32_t chunks);

 private:
  void Upload();

  const CudaDevice& device_;
  const Shape shape_;
  std::vector<std::unique_ptr<CudaBuffer>> buffers_;
  std::vector<std::string> images_;
};

}  // namespace kvloft
