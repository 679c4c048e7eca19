#include "planner/kv_size.h"

#include <algorithm>

#include "absl/types/span.h"
#include "common/size.h"
#include "common/status.h"

namespace kvloft::plan {
namespace {

uint64_t DivideUp(uint64_t a, uint64_t b) { return (a + b - 1) / b; }

uint64_t RankElements(const Layer& layer, uint64_t ranks) {
  return DivideUp(layer.kv_heads, ranks) * layer.head_elements;
}

// FP8 applies only to attention, so an element of a state takes at least two bytes.
uint64_t RankStateBytes(const State& state, uint64_t ranks, uint64_t element_bytes) {
  const uint64_t model_bytes = std::max<uint64_t>(element_bytes, 2);
  return DivideUp(state.heads, ranks) * (state.head_elements * (state.float32 ? 4 : model_bytes) +
                                         state.head_convolution_elements * model_bytes) +
         DivideUp(state.groups, ranks) * state.group_convolution_elements * model_bytes;
}

absl::Status CheckParallelism(const Architecture& architecture, const EngineSetup& engine) {
  const uint64_t ranks = engine.tensor_parallel;
  if (architecture.query_heads % ranks != 0) {
    return InvalidArgument("--tp ", ranks, " does not divide num_attention_heads, which is ",
                           architecture.query_heads, "; choose a number that does");
  }
  for (const Layer& layer : architecture.layers) {
    if (layer.kv_heads == 0 || layer.kv_heads % ranks == 0 || ranks % layer.kv_heads == 0) continue;
    return InvalidArgument("--tp ", ranks, " cannot share out num_key_value_heads, which is ",
                           layer.kv_heads, "; choose a divisor or a multiple of it");
  }
  if (engine.pipeline_parallel <= architecture.layers.size()) return absl::OkStatus();
  return InvalidArgument("--pp ", engine.pipeline_parallel, " is more than num_hidden_layers");
}

// Splits the layers into pipeline stages as vLLM does: leftover layers go to the stages before the
// last.
uint64_t LargestStageElements(absl::Span<const Layer> layers, const EngineSetup& engine) {
  const uint64_t stages = engine.pipeline_parallel;
  const uint64_t each = layers.size() / stages;
  const uint64_t left_over = layers.size() % stages;
  uint64_t largest = 0;
  for (uint64_t after = stages; after-- > 0;) {
    const uint64_t count = each + (after >= 1 && after <= left_over ? 1 : 0);
    uint64_t elements = 0;
    for (const Layer& layer : layers.first(count)) {
      elements += RankElements(layer, engine.tensor_parallel);
    }
    layers.remove_prefix(count);
    largest = std::max(largest, elements);
  }
  return largest;
}

// This mirrors the connector's rule for a model without recurrent state.
uint64_t DefaultChunkTokens(const KvSize& size) {
  uint64_t tokens = size.block_tokens;
  while (2 * tokens <= 256 && 2 * tokens * size.bytes_per_token <= 64 * kMiB &&
         (tokens < 64 || tokens * size.bytes_per_token < kMiB)) {
    tokens *= 2;
  }
  return tokens;
}

}  // namespace

uint64_t KvSize::RestoredBytes(uint64_t tokens) const {
  uint64_t size_bytes = tokens * full_bytes_per_token + state_bytes;
  for (const auto& [window, each] : bytes_per_token_by_window) {
    size_bytes += std::min(tokens, window) * each;
  }
  return size_bytes;
}

absl::StatusOr<KvSize> SizeKv(const Architecture& architecture, const EngineSetup& engine) {
  KVLOFT_RETURN_IF_ERROR(CheckParallelism(architecture, engine));
  KvSize size{.block_tokens = engine.block_tokens};
  KVLOFT_ASSIGN_OR_RETURN(size.element_bytes, engine.element_bytes
                                                  ? absl::StatusOr<uint64_t>(*engine.element_bytes)
                                                  : architecture.auto_element_bytes);
  const uint64_t ranks = engine.tensor_parallel;
  uint64_t state_page_bytes = 0;
  uint64_t token_page_bytes = 1;
  for (const Layer& layer : architecture.layers) {
    if (layer.state) {
      state_page_bytes = RankStateBytes(*layer.state, ranks, size.element_bytes);
      size.state_bytes += ranks * state_page_bytes;
    }
    const uint64_t each = RankElements(layer, 1) * size.element_bytes;
    if (each == 0) continue;
    token_page_bytes = RankElements(layer, ranks) * size.element_bytes;
    ++size.attention_layers;
    size.bytes_per_token += each;
    (layer.window_tokens == 0 ? size.full_bytes_per_token
                              : size.bytes_per_token_by_window[layer.window_tokens]) += each;
  }
  size.rank_bytes_per_token =
      LargestStageElements(architecture.layers, engine) * size.element_bytes;
  // vLLM enlarges the blocks of a hybrid model until a state fits in one.
  size.gpu_step_tokens =
      size.block_tokens *
      std::max<uint64_t>(DivideUp(state_page_bytes, size.block_tokens * token_page_bytes), 1);
  size.chunk_tokens = size.state_bytes > 0 ? size.gpu_step_tokens : DefaultChunkTokens(size);
  return size;
}

}  // namespace kvloft::plan
