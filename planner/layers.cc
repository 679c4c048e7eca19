#include "planner/layers.h"

#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "common/status.h"
#include "planner/fields.h"
#include "workload/json_limits.h"

namespace kvloft::plan {
namespace {

using Json = Fields::Json;

enum class Kind { kFull, kSliding, kChunked, kRecurrent, kNothing };

constexpr uint64_t kMaxLayers = 4096;
constexpr uint64_t kMaxHeadElements = 1 << 24;
constexpr uint64_t kMaxHeads = 4096;
constexpr char kNotUnderstood[] = "which the planner does not understand, so it cannot size the KV";

// The defaults that Transformers fills in. Multimodal checkpoints in particular leave these fields
// out.
constexpr char kDefaultsByModelType[] = R"({
  "cohere2": {"sliding_window_pattern": 4},
  "falcon": {"multi_query": true},
  "gemma": {"head_dim": 256},
  "gemma2": {"head_dim": 256, "num_key_value_heads": 4, "sliding_window_pattern": 2},
  "gemma3_text": {"head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4,
                  "sliding_window": 4096, "sliding_window_pattern": 6},
  "gemma4_text": {"head_dim": 256, "global_head_dim": 512, "sliding_window_pattern": 6},
  "gpt_bigcode": {"multi_query": true},
  "gpt_oss": {"sliding_window_pattern": 2},
  "llama4_text": {"head_dim": 128, "attention_chunk_size": 8192},
  "mistral": {"num_key_value_heads": 8, "sliding_window": 4096},
  "nemotron_h": {"mamba_ssm_cache_dtype": "float32"},
  "qwen2": {"use_sliding_window": false},
  "qwen3": {"head_dim": 128, "use_sliding_window": false},
  "qwen3_next": {"full_attention_interval": 4}
})";

// A field whose name contains one of these words may change what is cached. If the planner has not
// read such a field, it rejects the model rather than guess.
constexpr std::array kShapingWords = {"kv_",
                                      "_kv",
                                      "key_value",
                                      "head_dim",
                                      "window",
                                      "layer_type",
                                      "block_type",
                                      "hybrid",
                                      "multi_query",
                                      "index_",
                                      "compress",
                                      "cross_att",
                                      "attn_layer",
                                      "attn_config",
                                      "attn_type",
                                      "attention_type",
                                      "attention_layers",
                                      "attention_groups",
                                      "recurrent",
                                      "use_cla",
                                      "is_encoder_decoder",
                                      "per_layer_config"};
constexpr std::array kRecurrentWords = {"mamba", "ssm_", "linear_", "conv_", "state_size"};
constexpr std::array kHarmlessWords = {"bias", "norm", "qkv", "scale", "mtp_", "token", "rope"};

template <size_t Size>
bool HasAny(const std::string& name, const std::array<const char*, Size>& words) {
  return std::ranges::any_of(words,
                             [&](const char* word) { return absl::StrContains(name, word); });
}

void RejectUnread(Fields& fields, bool recurrent) {
  for (const std::string& name : fields.Unread()) {
    if (HasAny(name, kHarmlessWords)) continue;
    if (HasAny(name, kShapingWords) || (!recurrent && HasAny(name, kRecurrentWords))) {
      fields.Reject(absl::CEscape(name), absl::StrCat("is a field ", kNotUnderstood));
    }
  }
}

std::vector<Kind> NamedKinds(Fields& text, const char* field, const std::vector<Json>& names) {
  static const auto* const kinds_by_name =
      new std::map<std::string, Kind>{{"full_attention", Kind::kFull},
                                      {"attention", Kind::kFull},
                                      {"*", Kind::kFull},
                                      {"sliding_attention", Kind::kSliding},
                                      {"chunked_attention", Kind::kChunked},
                                      {"linear_attention", Kind::kRecurrent},
                                      {"mamba", Kind::kRecurrent},
                                      {"M", Kind::kRecurrent},
                                      {"mlp", Kind::kNothing},
                                      {"-", Kind::kNothing},
                                      {"moe", Kind::kNothing},
                                      {"E", Kind::kNothing}};
  std::vector<Kind> kinds;
  for (const Json& name : names) {
    const auto found = kinds_by_name->find(name.is_string() ? name.get<std::string>() : "");
    if (found == kinds_by_name->end()) {
      text.Reject(absl::StrCat(field, "[", kinds.size(), "]"),
                  absl::StrCat(Is(name), ", ", kNotUnderstood));
    }
    kinds.push_back(found == kinds_by_name->end() ? Kind::kNothing : found->second);
  }
  return kinds;
}

// Returns an empty list unless the configuration names the kind of each layer.
std::vector<Kind> ListedKinds(Fields& text, size_t layers) {
  const std::string pattern = text.Text({"hybrid_override_pattern"});
  const std::vector<Json> types = text.List("layer_types", layers);
  const std::vector<Json> blocks = text.List("layers_block_type", layers);
  if (!types.empty()) return NamedKinds(text, "layer_types", types);
  if (!blocks.empty()) return NamedKinds(text, "layers_block_type", blocks);
  if (!pattern.empty() && pattern.size() != layers) {
    text.Reject("hybrid_override_pattern",
                absl::StrCat("must have one letter for each of the ", layers, " layers"));
    return {};
  }
  std::vector<Json> letters;
  for (const char letter : pattern)
    letters.emplace_back(std::string(1, !absl::ascii_isprint(letter) ? '?' : letter));
  return NamedKinds(text, "hybrid_override_pattern", letters);
}

// Older configurations describe the layers by a rule instead of a list.
std::vector<Kind> KindsByRule(Fields& text, size_t layers) {
  const bool slides =
      text.Switch("use_sliding_window").value_or(true) && text.OptionalCount({"sliding_window"});
  const uint64_t first_sliding = text.OptionalCount({"max_window_layers"}).value_or(0);
  const auto sliding_period = text.OptionalCount({"sliding_window_pattern"});
  const auto attention_period = text.OptionalCount({"full_attention_interval"});
  const bool chunked = text.OptionalCount({"attention_chunk_size"}).has_value();
  const uint64_t global_period = text.OptionalCount({"no_rope_layer_interval"}).value_or(4);
  const std::vector<Json> local =
      chunked ? text.List("no_rope_layers", layers) : std::vector<Json>();
  std::vector<Kind> kinds(layers, Kind::kFull);
  for (size_t i = 0; i < layers; ++i) {
    if (attention_period) {
      if ((i + 1) % *attention_period != 0) kinds[i] = Kind::kRecurrent;
    } else if (chunked) {
      if (local.empty() ? (i + 1) % global_period != 0 : local[i] != 0) kinds[i] = Kind::kChunked;
    } else if (slides && (sliding_period ? (i + 1) % *sliding_period != 0 : i >= first_sliding)) {
      kinds[i] = Kind::kSliding;
    }
  }
  return kinds;
}

std::vector<Kind> ReadKinds(Fields& text) {
  const Json* blocks = text.Find("layers_block_type");
  uint64_t layers = blocks != nullptr && !text.Find("num_hidden_layers")
                        ? blocks->size()
                        : text.Count({"num_hidden_layers", "n_layer", "num_layers"});
  // Each layer of this model has two attention blocks.
  if (absl::StartsWith(text.Text({"model_type"}), "longcat_flash")) {
    layers = 2 * text.Count({"num_layers"});
  }
  if (layers > kMaxLayers) {
    text.Reject("num_hidden_layers", absl::StrCat("is more than ", kMaxLayers));
    return {};
  }
  // Mark these fields as read, since a list of layer types overrides them.
  for (const char* rule : {"use_sliding_window", "sliding_window", "max_window_layers",
                           "sliding_window_pattern", "_sliding_window_pattern"}) {
    text.Find(rule);
  }
  std::vector<Kind> kinds = ListedKinds(text, layers);
  return kinds.empty() ? KindsByRule(text, layers) : kinds;
}

uint64_t HeadSize(Fields& text, uint64_t query_heads) {
  if (const auto size = text.OptionalCount({"head_dim", "attention_head_dim", "kv_channels"})) {
    return *size;
  }
  const uint64_t hidden = text.Count({"hidden_size", "n_embd"});
  if (hidden % query_heads != 0) {
    text.Reject("head_dim",
                "is missing, and num_attention_heads does not divide hidden_size; add it");
  }
  return hidden / query_heads;
}

uint64_t KvHeads(Fields& text, uint64_t query_heads) {
  const auto heads = text.OptionalCount(
      {"num_key_value_heads", "num_kv_heads", "n_head_kv", "multi_query_group_num"});
  if (text.Switch("multi_query").value_or(false) &&
      !text.Switch("new_decoder_architecture").value_or(false)) {
    return 1;
  }
  if (!heads && text.Find("num_key_value_heads") != nullptr) text.Count({"num_key_value_heads"});
  if (query_heads % heads.value_or(1) != 0) {
    text.Reject("num_key_value_heads", "does not divide num_attention_heads; correct one of them");
  }
  return heads.value_or(query_heads);
}

Layer AttentionLayer(Fields& text, Kind kind, uint64_t query_heads) {
  Layer layer;
  if (kind == Kind::kSliding) layer.window_tokens = text.Count({"sliding_window"});
  if (kind == Kind::kChunked) layer.window_tokens = text.Count({"attention_chunk_size"});
  if (const auto latent = text.OptionalCount({"kv_lora_rank"})) {
    // Mark these fields as read. They describe heads that are computed from the latent, and are not
    // cached.
    for (const char* name :
         {"num_key_value_heads", "head_dim", "qk_head_dim", "qk_nope_head_dim", "v_head_dim"}) {
      text.Find(name);
    }
    layer.kv_heads = 1;
    layer.head_elements = *latent + text.Count({"qk_rope_head_dim"});
    return layer;
  }
  if (text.Find("qk_rope_head_dim") != nullptr) text.Count({"kv_lora_rank"});
  layer.kv_heads = KvHeads(text, query_heads);
  layer.head_elements = 2 * HeadSize(text, query_heads);
  const auto global_size = text.OptionalCount({"global_head_dim"});
  const auto global_heads = text.OptionalCount({"num_global_key_value_heads"});
  if (kind != Kind::kFull || text.Find("per_layer_config") != nullptr) return layer;
  if (global_size) layer.head_elements = 2 * *global_size;
  if (global_heads && text.Switch("attention_k_eq_v").value_or(false))
    layer.kv_heads = *global_heads;
  return layer;
}

State GatedDeltaState(Fields& text) {
  const uint64_t history = text.Count({"linear_conv_kernel_dim"}) - 1;
  const uint64_t key_size = text.Count({"linear_key_head_dim"});
  const uint64_t value_size = text.Count({"linear_value_head_dim"});
  return {.heads = text.Count({"linear_num_value_heads"}),
          .head_elements = key_size * value_size,
          .head_convolution_elements = history * value_size,
          .groups = text.Count({"linear_num_key_heads"}),
          .group_convolution_elements = history * 2 * key_size};
}

State Mamba2State(Fields& text) {
  const uint64_t heads = text.Count({"mamba_n_heads", "mamba_num_heads"});
  const uint64_t history = text.Count({"mamba_d_conv", "conv_kernel"}) - 1;
  const uint64_t state_size = text.Count({"mamba_d_state", "ssm_state_size"});
  const Json* given = text.Find("mamba_d_head");
  const uint64_t head_size =
      given != nullptr && *given == "auto"
          ? text.Count({"mamba_expand"}) * text.Count({"hidden_size"}) / heads
          : text.Count({"mamba_d_head", "mamba_head_dim"});
  return {.heads = heads,
          .head_elements = head_size * state_size,
          .head_convolution_elements = history * head_size,
          .groups = text.Count({"mamba_n_groups", "n_groups"}),
          .group_convolution_elements = history * 2 * state_size};
}

Layer RecurrentLayer(Fields& text) {
  const bool mamba = text.OptionalCount({"mamba_n_heads", "mamba_num_heads"}).has_value();
  State state = mamba ? Mamba2State(text) : GatedDeltaState(text);
  state.float32 = text.Text({"mamba_ssm_cache_dtype", "mamba_ssm_dtype"}) == "float32";
  return {.state = state};
}

// Nemotron's models from neural architecture search describe each layer in `block_configs`.
void ApplyBlockConfigs(Fields& text, uint64_t query_heads, std::vector<Layer>& layers) {
  const std::vector<Json> blocks = text.List("block_configs", layers.size());
  for (size_t i = 0; i < blocks.size(); ++i) {
    Fields block = text.Within(blocks[i], absl::StrCat("block_configs[", i, "]"));
    const Json* described = block.Find("attention");
    if (described == nullptr) return block.Reject("attention", "is missing; add it");
    Fields attention = block.Within(*described, "attention");
    if (attention.Switch("no_op").value_or(false) ||
        attention.Switch("replace_with_linear").value_or(false)) {
      layers[i] = {};
      continue;
    }
    const uint64_t group = attention.Count({"n_heads_in_group"});
    if (query_heads % group != 0) {
      attention.Reject("n_heads_in_group", "does not divide num_attention_heads; correct it");
    }
    layers[i].kv_heads = query_heads / group;
    RejectUnread(attention, false);
  }
}

// Transformers' `per_layer_config` lists the fields that differ, by the layer's number.
void ApplyPerLayerConfig(Fields& text, std::vector<Layer>& layers) {
  const Json* changes = text.Find("per_layer_config");
  if (changes == nullptr) return;
  Fields all = text.Within(*changes, "per_layer_config");
  for (const std::string& number : all.Unread()) {
    size_t index = 0;
    if (!absl::SimpleAtoi(number, &index) || index >= layers.size()) {
      return all.Reject(absl::CEscape(number), "is no layer's number");
    }
    Fields change = all.Within(changes->at(number), number);
    Layer& layer = layers[index];
    if (const auto heads = change.OptionalCount({"num_key_value_heads"})) layer.kv_heads = *heads;
    if (const auto size = change.OptionalCount({"head_dim"})) layer.head_elements = 2 * *size;
    if (change.Find("skip")) change.Reject("skip", absl::StrCat("is a field ", kNotUnderstood));
    RejectUnread(change, false);
  }
}

bool IsPlausible(const Layer& layer) {
  const State state = layer.state.value_or(State());
  return std::max({layer.kv_heads, state.heads, state.groups}) <= kMaxHeads &&
         std::max({layer.head_elements, state.head_elements, state.head_convolution_elements,
                   state.group_convolution_elements}) <= kMaxHeadElements;
}

std::vector<Layer> ReadLayers(Fields& text, uint64_t query_heads) {
  const std::vector<Kind> kinds = ReadKinds(text);
  std::vector<Layer> layers(kinds.size());
  for (size_t i = 0; i < kinds.size(); ++i) {
    if (kinds[i] == Kind::kNothing) continue;
    layers[i] = kinds[i] == Kind::kRecurrent ? RecurrentLayer(text)
                                             : AttentionLayer(text, kinds[i], query_heads);
  }
  ApplyBlockConfigs(text, query_heads, layers);
  ApplyPerLayerConfig(text, layers);
  // These last layers reuse the KV of earlier ones, and have none of their own.
  const uint64_t sharing = text.OptionalCount({"num_kv_shared_layers"}).value_or(0);
  std::fill_n(layers.rbegin(), std::min(sharing, layers.size()), Layer());
  RejectUnread(text, std::ranges::count(kinds, Kind::kRecurrent) > 0);
  if (std::ranges::none_of(layers, &Layer::kv_heads)) {
    text.Reject("num_hidden_layers", "counts no layer with attention, so there is no KV to size");
  }
  if (!std::ranges::all_of(layers, IsPlausible)) {
    text.Reject("num_attention_heads", "or another dimension is larger than any model's");
  }
  return layers;
}

// Any other kind of quantised cache is an error.
bool HasFp8Cache(Fields quantization) {
  bool fp8 = false;
  for (const char* name : {"kv_cache_scheme", "kv_cache_quant_algo"}) {
    const Json* scheme = quantization.Find(name);
    if (scheme == nullptr) continue;
    fp8 = *scheme == "FP8" || *scheme == "fp8" ||
          (scheme->is_object() && scheme->value("num_bits", Json()) == 8);
    if (!fp8) quantization.Reject(name, "is not FP8");
  }
  return fp8;
}

// vLLM runs a float32 checkpoint in 16 bits. Quantised weights alone do not change the KV's type.
absl::StatusOr<uint64_t> AutoElementBytes(const Json& config) {
  absl::Status first_error;
  Fields root(config, "", first_error);
  const std::string dtype = root.Text({"dtype", "torch_dtype"});
  if (!dtype.empty() && dtype != "bfloat16" && dtype != "float16" && dtype != "float32") {
    root.Reject(root.Find("dtype") ? "dtype" : "torch_dtype", Is(dtype));
  }
  bool fp8 = false;
  if (const Json* described = root.Find("quantization_config")) {
    Fields quantization = root.Within(*described, "quantization_config");
    // ModelOpt nests the settings like this.
    const Json* nested = quantization.Find("quantization");
    fp8 = HasFp8Cache(quantization) || (nested != nullptr && nested->is_object() &&
                                        HasFp8Cache(quantization.Within(*nested, "quantization")));
  }
  if (!first_error.ok())
    return InvalidArgument(first_error.message(), "; say what the KV is with --kv-dtype");
  return fp8 ? 1 : 2;
}

absl::StatusOr<Json> Parse(const std::string& text) {
  if (absl::StartsWith(text, "\xFF\xFE") || absl::StartsWith(text, "\xFE\xFF")) {
    return InvalidArgument("it is UTF-16; save it as UTF-8, as the engine needs it too");
  }
  if (const absl::Status bounded = CheckJsonLimits(text); !bounded.ok()) {
    return InvalidArgument(bounded.message(), "; give the model's config.json");
  }
  try {
    // Python writes Infinity and NaN, which are not JSON. Mamba's time_step_limit is an example.
    Json config = Json::parse(absl::StrReplaceAll(text, {{"Infinity", "1e308"}, {"NaN", "null"}}),
                              nullptr, true, /*ignore_comments=*/true);
    if (config.is_object()) return config;
    return InvalidArgument("it ", Is(config), "; give the model's config.json");
  } catch (const Json::exception& error) {
    absl::string_view cause = error.what();
    cause.remove_prefix(cause.find(' ') + 1);  // Skip the library's error code.
    return InvalidArgument("not JSON (", absl::CEscape(cause.substr(0, 200)),
                           "); give the model's config.json");
  }
}

// Returns the configuration of the language model, the only part of a multimodal model that has KV.
Json LanguageModel(Json config, std::string& prefix) {
  for (const char* name : {"thinker_config", "text_config", "llm_config", "language_config"}) {
    if (!config.contains(name) || !config[name].is_object()) continue;
    config = Json(config[name]);
    absl::StrAppend(&prefix, name, ".");
  }
  const Json defaults = Json::parse(kDefaultsByModelType);
  if (const Json type = config.value("model_type", Json()); type.is_string()) {
    const Json own = defaults.value(type.get<std::string>(), Json::object());
    for (const auto& field : own.items()) config.emplace(field.key(), field.value());
  }
  return config;
}

}  // namespace

bool ComparedWithVllm(const std::string& model_type) {
  constexpr std::array kCompared = {
      "deepseek_v3",  "gemma2",     "gemma3_text", "gemma4_text",      "llama",     "mistral",
      "nemotron-nas", "nemotron_h", "qwen3",       "qwen3_5_moe_text", "qwen3_next"};
  return std::ranges::count(kCompared, model_type) > 0;
}

absl::StatusOr<Architecture> ReadArchitecture(const std::string& config_json) {
  KVLOFT_ASSIGN_OR_RETURN(const Json config, Parse(config_json));
  std::string prefix;
  const Json language_model = LanguageModel(config, prefix);
  absl::Status first_error;
  if (Fields root(config, "", first_error); root.Switch("is_encoder_decoder").value_or(false)) {
    root.Reject("is_encoder_decoder", absl::StrCat("is true, ", kNotUnderstood));
  }
  Fields text(language_model, prefix, first_error);
  Architecture architecture{.model_type = text.Text({"model_type"}),
                            .query_heads = text.Count({"num_attention_heads", "n_head"}),
                            .auto_element_bytes = AutoElementBytes(config)};
  architecture.layers = ReadLayers(text, architecture.query_heads);
  KVLOFT_RETURN_IF_ERROR(first_error);
  return architecture;
}

}  // namespace kvloft::plan
