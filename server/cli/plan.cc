// `kvloft plan`: sizes the KV, measures what was not given, predicts and reports.
#include <algorithm>
#include <cmath>
#include <fstream>
#include <iostream>
#include <utility>

#include "absl/strings/str_join.h"
#include "common/scratch_file.h"
#include "common/status.h"
#include "server/cli/commands.h"
#include "server/cli/plan_options.h"
#include "server/cli/plan_probe.h"
#include "server/config/values.h"
#include "server/plan/model_file.h"
#include "server/plan/report.h"
#include "server/plan/simulation.h"
#include "server/plan/tables.h"

namespace kvloft {
namespace {

using plan::Plan;

// How far prefill is measured when there is no workload.
constexpr uint64_t kDefaultLongestTokens = 8192;
// An input that may be off by this share gets a note.
constexpr double kNotableError = 0.25;

absl::Status SizeModel(const PlanOptions& options, Plan& plan) {
  const absl::StatusOr<plan::ModelFile> file = plan::ReadModelFile(options.model);
  if (!file.ok()) return WithContext("--model", file.status());
  const absl::StatusOr<plan::Architecture> architecture = plan::ReadArchitecture(file->text);
  const absl::StatusOr<plan::KvSize> size =
      architecture.ok() ? plan::SizeKv(*architecture, options.engine) : architecture.status();
  if (!size.ok()) return WithContext(file->path, size.status());
  plan.model_type = architecture->model_type;
  plan.deployment.kv = *size;
  if (!plan::ComparedWithVllm(plan.model_type)) {
    plan.notes.emplace_back(
        "This type of model is sized by the usual meaning of its fields, and has not been compared "
        "with vLLM. Check it against the 'GPU KV cache size' that vLLM logs.");
  }
  return absl::OkStatus();
}

// Empty if there is no workload.
absl::StatusOr<std::vector<TraceRequest>> ReadWorkload(const PlanOptions& options) {
  if (options.trace.empty()) return plan::TraceOf(options.users);
  KVLOFT_ASSIGN_OR_RETURN(std::vector<TraceRequest> trace, ReadTrace(options.trace));
  if (std::ranges::any_of(trace, &TraceRequest::input_tokens)) return trace;
  return InvalidArgument(options.trace, " has no tokens: every input_length is 0");
}

absl::Status MeasureTiers(const PlanOptions& options, Plan& plan) {
  const plan::KvSize& kv = plan.deployment.kv;
  for (size_t i = 0; i < plan.deployment.tiers.size(); ++i) {
    plan::Candidate& tier = plan.deployment.tiers[i];
    if (!tier.measured) continue;
    const TierConfig& config = options.tier_configs[i];
    const absl::StatusOr<plan::StorageSpeed> speed =
        ProbeTier(config, kv.block_tokens * kv.bytes_per_token, options.probe);
    if (!speed.ok()) {
      return {speed.status().code(),
              absl::StrCat("cannot measure ", TierLabel(i, *config.type), ": ",
                           speed.status().message(), "; with bandwidth=SPEED it is not measured")};
    }
    tier.speed = *speed;
    for (const std::string& folder : config.Texts("path")) {
      if (NearestExisting(folder) == folder) continue;
      plan.notes.push_back(
          absl::StrCat(folder, " does not exist, so ", NearestExisting(folder), " was measured."));
    }
  }
  return absl::OkStatus();
}

absl::Status FindPrefill(const PlanOptions& options, uint64_t longest_tokens, Plan& plan) {
  if (plan.prefill_measured) {
    KVLOFT_ASSIGN_OR_RETURN(const CompletionServer server,
                            CompletionServer::Connect(options.server, options.served_model));
    KVLOFT_ASSIGN_OR_RETURN(plan.prefill, plan::MeasurePrefill(server, longest_tokens));
    const bool predicts = !options.trace.empty() || options.users.count > 0;
    if (const auto limit = server.max_tokens(); predicts && limit && *limit <= longest_tokens) {
      plan.notes.push_back(absl::StrCat("The longest prompt has ", longest_tokens,
                                        " tokens, which the server would refuse: its "
                                        "max_model_len is ",
                                        *limit, "."));
    }
  }
  if (!plan.prefill.empty()) plan.deployment.prefill = plan::PrefillCurve::Fit(plan.prefill);
  return absl::OkStatus();
}

void NotePoorFit(Plan& plan) {
  const plan::PrefillCurve& curve = plan.deployment.prefill;
  for (const plan::PrefillPoint& point : plan.prefill) {
    const double fitted = curve.fixed_seconds + curve.Seconds(0, point.tokens);
    if (std::abs(fitted / point.seconds - 1) <= kNotableError) continue;
    plan.notes.push_back(absl::StrCat("The prefill times fit no rising curve: at ", point.tokens,
                                      " tokens the best has ", plan::FormatSeconds(fitted), " for ",
                                      plan::FormatSeconds(point.seconds),
                                      ". Check them, or measure them again on an idle server."));
    return;
  }
}

void NoteWeakWorkload(const PlanOptions& options, absl::Span<const TraceRequest> trace,
                      Plan& plan) {
  const double modelled = plan.prediction->modelled_baseline_seconds;
  if (options.baseline_seconds > 2 * modelled) {
    plan.notes.push_back(absl::StrCat(
        "Prefill explains only ", plan::FormatSeconds(modelled),
        " of --baseline-ttft. The rest is kept in every scenario; if it is queueing, more "
        "prefills a second will shorten it, and the gain is larger than shown."));
  }
  double tokens = 0;
  double partial_tokens = 0;
  for (const TraceRequest& request : trace) {
    tokens += request.input_tokens;
    partial_tokens += request.input_tokens % kTraceChunkTokens;
  }
  if (!options.trace.empty() && partial_tokens > kNotableError * tokens) {
    plan.notes.push_back(absl::StrCat(
        plan::FormatShare(partial_tokens / tokens), " of the trace's tokens lie beyond a prompt's ",
        "last whole ", kTraceChunkTokens, " and are taken never to repeat, so hit rates may be ",
        "higher. For prompts this short, use --users and --context."));
  }
}

void NoteWeakInputs(const std::vector<Setting>& given, uint64_t longest_tokens, Plan& plan) {
  std::vector<std::string> defaults;
  for (const char* key : {"memory", "memory-bandwidth", "restore-overhead"}) {
    if (std::ranges::count(given, key, &Setting::key) == 0)
      defaults.push_back(absl::StrCat("--", key));
  }
  if (!defaults.empty()) {
    plan.notes.push_back(
        absl::StrCat("Given only by default: ", absl::StrJoin(defaults, ", "), "."));
  }
  if (!plan.prediction) return;
  const uint64_t known = std::ranges::max(plan.prefill, {}, &plan::PrefillPoint::tokens).tokens;
  if (longest_tokens > 2 * known) {
    plan.notes.push_back(absl::StrCat("Prefill is known up to ", known,
                                      " tokens, and extrapolated to ", longest_tokens, "."));
  }
  if (plan.prediction->requests > plan::kCurveRequests) {
    plan.notes.push_back(
        absl::StrCat("The capacity table is of the first ", plan::kCurveRequests, " requests."));
  }
  const uint64_t longest_bytes = plan.deployment.kv.RestoredBytes(longest_tokens);
  if (static_cast<double>(longest_bytes) > plan.deployment.GpuBytes()) {
    plan.notes.push_back(
        absl::StrCat("The longest prompt has ", FormatSize(longest_bytes),
                     " of KV, more than --gpu-kv, so the engine would refuse it."));
  }
}

absl::Status WriteFile(const std::string& path, const std::string& text) {
  std::ofstream file(path);
  return file << text << std::flush ? absl::OkStatus() : ErrnoError("cannot write ", path);
}

// The figures come first, so that a mistyped path does not cost a measurement.
absl::Status Report(const PlanOptions& options, const Plan& plan, bool json) {
  std::cout << (json ? JsonReport(plan) : TextReport(plan)) << std::flush;
  if (!options.html_path.empty()) {
    KVLOFT_RETURN_IF_ERROR(WriteFile(options.html_path, HtmlReport(plan)));
  }
  if (options.config_path.empty()) return absl::OkStatus();
  const std::string config = DaemonConfig(plan);
  if (config.empty()) {
    std::cerr << "No daemon is recommended, so " << options.config_path << " was not written.\n";
    return absl::OkStatus();
  }
  return WriteFile(options.config_path, absl::StrCat("# ", Recommendation(plan), "\n", config));
}

}  // namespace

absl::Status RunPlan(const PlanArguments& arguments) {
  KVLOFT_ASSIGN_OR_RETURN(const PlanOptions options, ReadPlanOptions(arguments.settings));
  Plan plan{.model = options.model,
            .deployment = options.deployment,
            .memory_text = ExactSize(options.deployment.memory_bytes),
            .prefill = options.prefill,
            .prefill_measured = !options.server.empty(),
            .baseline_seconds = options.baseline_seconds};
  KVLOFT_RETURN_IF_ERROR(SizeModel(options, plan));
  KVLOFT_ASSIGN_OR_RETURN(const std::vector<TraceRequest> trace, ReadWorkload(options));
  const uint64_t longest_tokens =
      trace.empty()
          ? kDefaultLongestTokens
          : std::ranges::max_element(trace, {}, &TraceRequest::input_tokens)->input_tokens;
  KVLOFT_RETURN_IF_ERROR(FindPrefill(options, longest_tokens, plan));
  KVLOFT_RETURN_IF_ERROR(MeasureTiers(options, plan));
  if (!trace.empty()) {
    const auto users = options.trace.empty() ? std::optional(options.users) : std::nullopt;
    plan.prediction = Predict(plan.deployment, trace, users, options.baseline_seconds);
    NoteWeakWorkload(options, trace, plan);
  }
  NotePoorFit(plan);
  if (!plan.prefill.empty()) NoteWeakInputs(arguments.settings, longest_tokens, plan);
  return Report(options, plan, arguments.json);
}

}  // namespace kvloft
