// Reads what each layer of a model caches between tokens from its Hugging Face config.json.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace kvloft::plan {

// The state of a recurrent layer, in elements. Tensor parallelism splits it among the ranks.
struct State {
  uint64_t heads = 0;
  uint64_t head_elements = 0;
  uint64_t head_convolution_elements = 0;
  // Each rank has at least one group.
  uint64_t groups = 0;
  uint64_t group_convolution_elements = 0;
  bool float32 = false;  // Whether `head_elements` are float32. The rest has the model's dtype.
};

// A layer with neither heads nor a state caches nothing.
struct Layer {
  uint64_t kv_heads = 0;       // It is 1 for an MLA latent, which every rank replicates.
  uint64_t head_elements = 0;  // The elements for one token: K and V together, or the latent.
  uint64_t window_tokens = 0;  // It is 0 for full attention.
  std::optional<State> state;
};

struct Architecture {
  std::string model_type;
  uint64_t query_heads = 0;
  std::vector<Layer> layers;
  // The element size that vLLM's "auto" KV dtype resolves to, or the reason why it is unknown.
  absl::StatusOr<uint64_t> auto_element_bytes;
};

// Errors are InvalidArgument, and name the field.
absl::StatusOr<Architecture> ReadArchitecture(const std::string& config_json);

// Returns whether the tests compare the sizes for this type of model with vLLM's own.
bool ComparedWithVllm(const std::string& model_type);

}  // namespace kvloft::plan
