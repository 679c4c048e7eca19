// The KV of Llama 3.1 70B in bf16, and the layouts that the vLLM connector registers for it.
// tests/vllm/test_vllm_layouts.py holds the connector to the same formulas.
#pragma once

#include <cstdint>
#include <vector>

#include "client/cpp/client.h"
#include "common/size.h"

namespace kvloft::llama {

inline constexpr uint32_t kLayers = 80;
inline constexpr uint64_t kLayerBytes = 64 * kKiB;  // Of a block of 16 tokens.
inline constexpr uint32_t kBlocksPerChunk = 4;
inline constexpr uint32_t kChunkTokens = 16 * kBlocksPerChunk;
inline constexpr uint64_t kChunkBytes = kBlocksPerChunk * kLayers * kLayerBytes;

// vLLM's names, which list the axes from the outermost. Before 0.29 each layer is an allocation.
enum class Order { kBHLNC, kBLHNC, kLBHNC, kLayersApart };

struct Engine {
  Order order;
  uint32_t ranks;
  uint32_t blocks;

  uint64_t share_bytes() const { return kLayerBytes / ranks; }
  uint32_t tensors() const { return order == Order::kLayersApart ? kLayers : 1; }
  uint64_t tensor_bytes() const { return share_bytes() * blocks * kLayers / tensors(); }

  client::Layout LayoutOf(uint32_t rank) const {
    const uint64_t share = share_bytes();
    client::Layout layout{kBlocksPerChunk, blocks, {}};
    for (uint32_t layer = 0; layer < kLayers; ++layer) {
      client::Piece piece{.block_stride_bytes = share,
                          .size_bytes = share,
                          .part_offset_bytes = layer * kLayerBytes + rank * share};
      if (order == Order::kLayersApart) {
        piece.region = layer;
      } else if (order == Order::kLBHNC) {
        piece.offset_bytes = layer * share * blocks;
      } else {
        piece.offset_bytes = layer * share;
        piece.block_stride_bytes = kLayers * share;
      }
      if (order == Order::kBHLNC) piece.part_offset_bytes = (rank * kLayers + layer) * share;
      layout.pieces.push_back(piece);
    }
    return layout;
  }
};

}  // namespace kvloft::llama
