// A model's config.json, as `kvloft plan` reads it.

#include "planner/layers.h"
#include "tests/fuzz/target.h"

namespace kvloft::fuzz {
namespace {

bool Run(absl::string_view input) {
  const absl::StatusOr<plan::Architecture> model = plan::ReadArchitecture(std::string(input));
  Require(model.ok() || absl::IsInvalidArgument(model.status()), "a refusal blames the file");
  Require(!model.ok() || model->layers.size() <= 4096, "the layers are bounded");
  return model.ok();
}

std::vector<std::string> Seeds() {
  return {R"({"model_type": "llama", "num_hidden_layers": 2, "num_attention_heads": 4, /* "[ */
              "num_key_value_heads": 2, "hidden_size": 256, "torch_dtype": "bfloat16"} // ")",
          R"({"text_config": {"model_type": "gemma3_text", "num_hidden_layers": 2, "head_dim": 64,
              "num_attention_heads": 4, "sliding_window": 512, "limit": [0.0, Infinity],
              "layer_types": ["sliding_attention", "full_attention"]}, "dtype": "float16"})"};
}

const bool registered = Register({"model", Run, Seeds});

}  // namespace
}  // namespace kvloft::fuzz
