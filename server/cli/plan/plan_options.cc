#include "server/cli/plan/plan_options.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "server/cli/commands.h"
#include "server/config/rules.h"
#include "server/config/values.h"
#include "workload/trace.h"

namespace kvloft {
namespace {

constexpr uint64_t kMaxTokens = 1 << 24;
constexpr size_t kMaxCandidates = 8;
constexpr uint64_t kMaxMadeUpChunks = 1 << 26;

// The options as the flags give them, before the tiers are validated together.
struct Draft : PlanOptions {
  std::vector<ItemSettings> tiers;
};

using Apply = decltype(Rule<Draft>::apply);

// "16k" means 16,384, as it does for a model's context length.
absl::StatusOr<uint64_t> ReadNumber(absl::string_view text, uint64_t most) {
  absl::string_view digits = absl::StripAsciiWhitespace(text);
  const uint64_t unit =
      absl::ConsumeSuffix(&digits, "k") || absl::ConsumeSuffix(&digits, "K") ? 1024 : 1;
  uint32_t number = 0;
  if (absl::SimpleAtoi(digits, &number) && number > 0 && number * unit <= most)
    return number * unit;
  return InvalidArgument("'", text, "' is no whole number from 1 to ", most);
}

absl::StatusOr<double> ReadSeconds(const std::string& text) {
  KVLOFT_ASSIGN_OR_RETURN(const absl::Duration time, ReadDuration(text));
  return absl::ToDoubleSeconds(time);
}

absl::StatusOr<double> ReadBandwidth(const std::string& text) {
  const absl::StatusOr<uint64_t> each_second = ParseSize(absl::StripSuffix(text, "/s"));
  // "Gb/s" and "Mb/s" are rejected: they mean bits, but ParseSize would read them as bytes.
  if (each_second.ok() && *each_second >= kMiB && !text.ends_with("Gb/s") &&
      !text.ends_with("Mb/s")) {
    return static_cast<double>(*each_second);
  }
  return InvalidArgument("'", text, "' is no speed in bytes; write it like 3.5GB/s");
}

absl::Status ReadPrefill(const std::string& text, size_t /*index*/, Draft& draft) {
  for (const absl::string_view part : absl::StrSplit(text, ',')) {
    const std::vector<std::string> sides = absl::StrSplit(part, '=');
    if (sides.size() != 2) return InvalidArgument("'", part, "' is not TOKENS=TIME, like 8k=0.8s");
    plan::PrefillPoint point;
    KVLOFT_ASSIGN_OR_RETURN(point.tokens, ReadNumber(sides[0], kMaxTokens));
    KVLOFT_ASSIGN_OR_RETURN(point.seconds, ReadSeconds(sides[1]));
    draft.prefill.push_back(point);
  }
  return absl::OkStatus();
}

absl::Status ReadKvDtype(const std::string& text, size_t /*index*/, Draft& draft) {
  constexpr std::array kBytes = {0, 2, 2, 1, 4, 2, 2, 1, 1};
  KVLOFT_ASSIGN_OR_RETURN(const size_t choice,
                          ReadChoice(text, {"auto", "bf16", "fp16", "fp8", "fp32", "bfloat16",
                                            "float16", "fp8_e4m3", "fp8_e5m2"}));
  if (choice > 0) draft.engine.element_bytes = kBytes[choice];
  return absl::OkStatus();
}

std::vector<Rule<plan::StorageSpeed>> SpeedRules() {
  using Speed = plan::StorageSpeed;
  return {{{"bandwidth"},
           [](const std::string& text, size_t, Speed& speed) {
             return Assign(ReadBandwidth(text), speed.read_bytes_per_second);
           }},
          {{"p50"},
           [](const std::string& text, size_t, Speed& speed) {
             return Assign(ReadSeconds(text), speed.p50_seconds);
           }},
          {{"p99"}, [](const std::string& text, size_t, Speed& speed) {
             return Assign(ReadSeconds(text), speed.p99_seconds);
           }}};
}

// Extracts the planner's own keys from a --tier value, and leaves the daemon's keys for
// ValidateTiers.
absl::Status AddTier(const std::string& text, size_t index, Draft& draft) {
  if (index == kMaxCandidates) return InvalidArgument("a plan compares up to ", index, " tiers");
  KVLOFT_ASSIGN_OR_RETURN(ItemSettings tier, ParseItemText(ListKeys()[0], text, ""));
  std::vector<Setting> given;
  for (Setting& setting : std::exchange(tier.settings, {})) {
    const bool ours = HasKey(KeysOf(SpeedRules()), CanonicalKey(setting.key));
    (ours ? given : tier.settings).push_back(std::move(setting));
  }
  plan::Candidate& candidate = draft.deployment.tiers.emplace_back();
  KVLOFT_RETURN_IF_ERROR(ApplyRules(SpeedRules(), given,
                                    {.label = absl::StrCat("tier ", index + 1)}, candidate.speed));
  candidate.measured = given.empty();
  if (!candidate.measured && candidate.speed.read_bytes_per_second == 0) {
    return InvalidArgument("'", text, "' gives a latency but no bandwidth; add bandwidth=3GB/s, ",
                           "or leave out p50 and p99 to have all three measured");
  }
  draft.tiers.push_back(std::move(tier));
  return absl::OkStatus();
}

// Makes a rule that parses a value with `read` and assigns it to the member that `field` returns.
template <typename Read, typename Field>
Apply Into(Read read, Field field) {
  return [=](const std::string& text, size_t, Draft& draft) {
    return Assign(read(text), field(draft));
  };
}
#define KVLOFT_FIELD(member) ([](Draft& draft) -> auto& { return draft.member; })

auto UpTo(uint64_t most) {
  return [most](const std::string& text) { return ReadNumber(text, most); };
}

absl::StatusOr<std::string> ReadText(const std::string& text) { return text; }

std::vector<Rule<Draft>> PlanRules() {
  return {
      {{"model", "MODEL", "A config.json, its folder, or an id in the local Hugging Face cache"},
       Into(ReadText, KVLOFT_FIELD(model))},
      {{"tp", "N", "Tensor parallelism (default: 1)"},
       Into(UpTo(1024), KVLOFT_FIELD(engine.tensor_parallel))},
      {{"pp", "N", "Pipeline parallelism (default: 1)"},
       Into(UpTo(1024), KVLOFT_FIELD(engine.pipeline_parallel))},
      {{"kv-dtype", "auto|bf16|fp16|fp8|fp32", "Of the KV cache (default: auto)"}, ReadKvDtype},
      {{"block-tokens", "N", "The engine's block size (default: 16)"},
       Into(UpTo(65536), KVLOFT_FIELD(engine.block_tokens))},
      {{"memory", "SIZE", "Of the memory pool (default: 64GiB)"},
       Into(ReadCapacity, KVLOFT_FIELD(deployment.memory_bytes))},
      {{"memory-bandwidth", "SPEED", "From the pool to a replica's GPUs (default: 20GB/s)"},
       Into(ReadBandwidth, KVLOFT_FIELD(deployment.memory_bytes_per_second))},
      {{"restore-overhead", "DURATION", "Of each request that loads anything (default: 20ms)"},
       Into(ReadSeconds, KVLOFT_FIELD(deployment.restore_overhead_seconds))},
      {{"policy", "adaptive|lru|arc", "What is evicted first (default: adaptive)"},
       Into(ReadPolicy, KVLOFT_FIELD(deployment.policy))},
      {{"tier", "KEY=VALUE,...",
        "A candidate, as for 'kvloft serve'; may repeat. It is measured, unless it has "
        "bandwidth=SPEED, and perhaps p50= and p99=DURATION",
        true},
       AddTier},
      {{"probe-size", "SIZE", "Of the scratch files on each tier (default: 1GiB)"},
       Into(ReadCapacity, KVLOFT_FIELD(probe.size_bytes))},
      {{"probe-time", "DURATION", "How long each tier is measured (default: 10s)"},
       Into(ReadDuration, KVLOFT_FIELD(probe.time))},
      {{"server", "URL", "An idle OpenAI-compatible server, on which prefill is measured"},
       Into(ReadText, KVLOFT_FIELD(server))},
      {{"served-model", "NAME", "Which of its models (default: the first)"},
       Into(ReadText, KVLOFT_FIELD(served_model))},
      {{"prefill", "TOKENS=DURATION,...",
        "Times to first token with no cache, in place of --server"},
       ReadPrefill},
      {{"gpu-kv", "SIZE", "The KV cache memory of each GPU, as the engine logs it"},
       Into(ReadCapacity, KVLOFT_FIELD(deployment.gpu_kv_bytes))},
      {{"replicas", "N",
        "Engines that get the requests at random, each with a daemon (default: 1)"},
       Into(UpTo(256), KVLOFT_FIELD(deployment.replicas))},
      {{"trace", "FILE", "The workload, in Mooncake's JSON Lines format"},
       Into(ReadText, KVLOFT_FIELD(trace))},
      {{"users", "N", "In place of --trace: users who take turns"},
       Into(UpTo(100'000), KVLOFT_FIELD(users.count))},
      {{"context", "TOKENS", "The prompt that each of them repeats, such as 32k"},
       Into(UpTo(kMaxTokens), KVLOFT_FIELD(users.context_tokens))},
      {{"turns", "N", "How often each sends it (default: 10)"},
       Into(UpTo(100), KVLOFT_FIELD(users.turns))},
      {{"baseline-ttft", "DURATION", "The mean that you observe on this workload without offload"},
       Into(ReadSeconds, KVLOFT_FIELD(baseline_seconds))},
      {{"html", "FILE", "Also write a report with charts"},
       Into(ReadText, KVLOFT_FIELD(html_path))},
      {{"write-config", "FILE", "Also write the recommended configuration"},
       Into(ReadText, KVLOFT_FIELD(config_path))},
  };
}
#undef KVLOFT_FIELD

// Storage that has yet to be bought has no path or URL, but a valid configuration must name one.
void AddPlaceholder(size_t index, ItemSettings& tier) {
  bool bucket = false;
  for (const Setting& setting : tier.settings) {
    const std::string key = CanonicalKey(setting.key);
    if (key == "path" || key == "url") return;
    bucket |= key == "type" && absl::AsciiStrToLower(setting.values[0]) == "s3";
  }
  const std::string place = absl::StrCat(bucket ? "s3://" : "/mnt/", "tier", index + 1, "/kvloft");
  tier.settings.push_back({.key = bucket ? "url" : "path", .values = {place}, .from_text = true});
}

// The values are written as JSON, whose strings and lists are also valid YAML.
std::string YamlOf(const ItemSettings& tier, const TierConfig& validated) {
  std::vector<std::string> entries;
  for (const Setting& setting : tier.settings) {
    const std::string key = CanonicalKey(setting.key);
    const nlohmann::json values =
        validated.values.contains(key) ? validated.Texts(key) : setting.values;
    entries.push_back(
        absl::StrCat(key, ": ",
                     (values.size() == 1 ? values[0] : values)
                         .dump(-1, ' ', false, nlohmann::json::error_handler_t::replace)));
  }
  return absl::StrCat("{", absl::StrJoin(entries, ", "), "}");
}

// Validates the tiers with the daemon's own schema, so that the daemon accepts the configuration
// that the plan recommends.
absl::Status ValidateTiers(bool needs_sizes, Draft& draft) {
  std::vector<plan::Candidate>& candidates = draft.deployment.tiers;
  for (size_t i = 0; i < candidates.size(); ++i) {
    if (!candidates[i].measured) AddPlaceholder(i, draft.tiers[i]);
  }
  KVLOFT_ASSIGN_OR_RETURN(const Config config, MakeConfig({}, {.lists = {{"tiers", draft.tiers}}}));
  for (size_t i = 0; i < candidates.size(); ++i) {
    const TierConfig& tier = config.tiers[i];
    const std::string label = TierLabel(i, *tier.type);
    if (!tier.type->traits.stores_chunks) {
      return InvalidArgument(label, " stores nothing, so it cannot be planned; leave it out");
    }
    if (needs_sizes && tier.read_only) {
      return InvalidArgument(label, " is read-only, so the workload would never fill it; ",
                             "plan it as its writers use it");
    }
    if (candidates[i].measured && tier.read_only) {
      return InvalidArgument(label, " is read-only, and measuring it would write to it; ",
                             "give its bandwidth");
    }
    if (needs_sizes && !tier.size_bytes) return InvalidArgument(label, ": size is missing; add it");
    candidates[i].name = tier.name;
    candidates[i].shared = tier.type->traits.shared;
    candidates[i].size_bytes = tier.size_bytes.value_or(0);
    candidates[i].yaml = YamlOf(draft.tiers[i], tier);
  }
  draft.tier_configs = config.tiers;
  return absl::OkStatus();
}

absl::Status CheckWorkload(const PlanOptions& options) {
  const plan::Users& users = options.users;
  if (!options.trace.empty() && (users.count > 0 || users.context_tokens > 0)) {
    return InvalidArgument("--trace and --users with --context are two workloads; keep one");
  }
  if (options.trace.empty() && (users.count == 0 || users.context_tokens == 0)) {
    return InvalidArgument("a prediction needs a workload: --trace, or --users with --context");
  }
  if (users.count * users.turns * (users.context_tokens / kTraceChunkTokens) > kMaxMadeUpChunks) {
    return InvalidArgument("that workload is too large to model; lower --users or --turns");
  }
  if (options.deployment.gpu_kv_bytes == 0) {
    return InvalidArgument(
        "a prediction needs --gpu-kv; vLLM logs it as 'Available KV cache memory'");
  }
  if (options.prefill.empty() && options.server.empty()) {
    return InvalidArgument(
        "a prediction needs the cost of prefill: --server URL, or --prefill 8k=0.8s");
  }
  return absl::OkStatus();
}

}  // namespace

std::vector<KeyHelp> PlanKeys() { return KeysOf(PlanRules()); }

absl::StatusOr<PlanOptions> ReadPlanOptions(const std::vector<Setting>& settings) {
  Draft draft;
  KVLOFT_RETURN_IF_ERROR(ApplyRules(PlanRules(), settings, {}, draft));
  if (draft.model.empty()) return InvalidArgument("plan needs --model, such as a config.json");
  if (!draft.server.empty() && !draft.prefill.empty()) {
    return InvalidArgument("--server measures what --prefill gives; keep one");
  }
  const bool predicts = !draft.trace.empty() || draft.users.count > 0 ||
                        draft.users.context_tokens > 0 || draft.baseline_seconds ||
                        !draft.config_path.empty();
  if (predicts) KVLOFT_RETURN_IF_ERROR(CheckWorkload(draft));
  KVLOFT_RETURN_IF_ERROR(ValidateTiers(predicts, draft));
  return static_cast<const PlanOptions&>(draft);
}

}  // namespace kvloft
