// Computes how many bytes of KV a model needs, in total and on one rank.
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
  std::optional<uint64_t> element_bytes;  // It is empty for "auto".
  uint64_t block_tokens = 16;
};

struct KvSize {
  // Returns how many bytes a load of `tokens` moves. For a sliding window, only the last window
  // moves.
  uint64_t RestoredBytes(uint64_t tokens) const;

  // These sizes are for the whole model. Bytes that several ranks replicate count once.
  uint64_t bytes_per_token = 0;  // The sum over all attention layers.
  uint64_t full_bytes_per_token = 0;
  std::map<uint64_t, uint64_t> bytes_per_token_by_window;
  uint64_t state_bytes = 0;  // The recurrent state of one prompt, whatever its length.

  uint64_t rank_bytes_per_token = 0;  // The figure for the rank that has the most.
  uint64_t block_tokens = 0;
  uint64_t element_bytes = 0;
  uint64_t attention_layers = 0;
  // The granularity of hits: in the engine's own cache, and in kvloft with the connector's
  // defaults.
  uint64_t gpu_step_tokens = 1;
  uint64_t chunk_tokens = 1;
};

absl::StatusOr<KvSize> SizeKv(const Architecture& architecture, const EngineSetup& engine);

}  // namespace kvloft::plan
