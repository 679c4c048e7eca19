// How many bytes of KV a model keeps, in all and on one rank.
#pragma once

#include <cstdint>
#include <map>
#include <optional>

#include "absl/status/statusor.h"
#include "planner/layers.h"

namespace kvloft::plan {

struct EngineSetup {
  uint64_t tensor_parallel = 1;
  uint64_t pipeline_parallel = 1;
  std::optional<uint64_t> element_bytes;  // Nothing for "auto".
  uint64_t block_tokens = 16;
};

struct KvSize {
  // What a load of so many tokens moves. Of a window, it moves only the end.
  uint64_t RestoredBytes(uint64_t tokens) const;

  // Of the whole model, with what several ranks hold counted once.
  uint64_t bytes_per_token = 0;  // In every attention layer.
  uint64_t full_bytes_per_token = 0;
  std::map<uint64_t, uint64_t> bytes_per_token_by_window;
  uint64_t state_bytes = 0;  // For a whole prompt, however long.

  uint64_t rank_bytes_per_token = 0;  // Of the rank that has the most.
  uint64_t block_tokens = 0;
  uint64_t element_bytes = 0;
  uint64_t attention_layers = 0;
  // The steps in which the engine's own cache hits, and kvloft with the connector's defaults.
  uint64_t gpu_step_tokens = 1;
  uint64_t chunk_tokens = 1;
};

absl::StatusOr<KvSize> SizeKv(const Architecture& architecture, const EngineSetup& engine);

}  // namespace kvloft::plan
