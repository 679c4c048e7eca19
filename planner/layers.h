// What each layer of a model keeps between tokens, as its Hugging Face config.json describes it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace kvloft::plan {

// A recurrent layer's state, in elements. Tensor parallelism splits it.
struct State {
  uint64_t heads = 0;
  uint64_t head_elements = 0;
  uint64_t head_convolution_elements = 0;
  // Each rank has at least one group.
  uint64_t groups = 0;
  uint64_t group_convolution_elements = 0;
  bool float32 = false;  // Of `head_elements`. The rest has the model's dtype.
};

// A layer with neither heads nor a state keeps nothing.
struct Layer {
  uint64_t kv_heads = 0;       // 1 for an MLA latent, which every rank has.
  uint64_t head_elements = 0;  // For one token: K and V together, or the latent.
  uint64_t window_tokens = 0;  // 0 for full attention.
  std::optional<State> state;
};

struct Architecture {
  std::string model_type;
  uint64_t query_heads = 0;
  std::vector<Layer> layers;
  // What vLLM's "auto" KV dtype comes to, or why that is not known.
  absl::StatusOr<uint64_t> auto_element_bytes;
};

// Errors are InvalidArgument, and name the field.
absl::StatusOr<Architecture> ReadArchitecture(const std::string& config_json);

// Whether the tests hold the sizes of this type of model against vLLM's own.
bool ComparedWithVllm(const std::string& model_type);

}  // namespace kvloft::plan
