// `kvloft plan`: computes the model's KV size, measures whatever was not given, predicts and
// reports.
#include <algorithm>
#include <fstream>
#include <iostream>
#include <optional>

#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "planner/model_file.h"
#include "planner/report.h"
#include "server/cli/commands.h"
#include "server/cli/plan/plan_notes.h"
#include "server/cli/plan/plan_options.h"
#include "server/cli/plan/plan_probe.h"
#include "server/config/values.h"

namespace kvloft {
namespace {

using plan::Plan;

// Without a workload, prefill is measured up to this prompt length.
constexpr uint64_t kDefaultLongestTokens = 8192;

absl::Status SizeModel(const PlanOptions& options, Plan& plan) {
  const absl::StatusOr<plan::ModelFile> file = plan::ReadModelFile(options.model);
  if (!file.ok()) return WithContext("--model", file.status());
  const absl::StatusOr<plan::Architecture> architecture = plan::ReadArchitecture(file->text);
  const absl::StatusOr<plan::KvSize> size =
      architecture.ok() ? plan::SizeKv(*architecture, options.engine) : architecture.status();
  if (!size.ok()) return WithContext(file->path, size.status());
  plan.model_type = architecture->model_type;
  plan.deployment.kv = *size;
  return absl::OkStatus();
}

// Returns an empty trace if no workload was given.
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
  }
  return absl::OkStatus();
}

absl::Status FindPrefill(const PlanOptions& options, uint64_t longest_tokens, Plan& plan) {
  if (plan.prefill_measured) {
    KVLOFT_ASSIGN_OR_RETURN(const CompletionServer server,
                            CompletionServer::Connect(options.server, options.served_model));
    KVLOFT_ASSIGN_OR_RETURN(plan.prefill, plan::MeasurePrefill(server, longest_tokens));
    plan.server_max_tokens = server.max_tokens();
  }
  if (!plan.prefill.empty()) plan.deployment.prefill = plan::PrefillCurve::Fit(plan.prefill);
  return absl::OkStatus();
}

absl::Status WriteFile(const std::string& path, const std::string& text) {
  std::ofstream file(path);
  return file << text << std::flush ? absl::OkStatus() : ErrnoError("cannot write ", path);
}

// Prints the figures before writing any file, so that a mistyped path does not lose a measurement.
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
  }
  plan.notes = NotesOn(plan, options, arguments.settings);
  return Report(options, plan, arguments.json);
}

}  // namespace kvloft
