#include "server/cli/plan/plan_notes.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/scratch_file.h"
#include "common/size.h"
#include "planner/layers.h"
#include "planner/simulation.h"
#include "planner/tables.h"

namespace kvloft {
namespace {

using Notes = std::vector<std::string>;

// An input gets a note if it may be wrong by more than this share.
constexpr double kNotableError = 0.25;

void AddMissingFolderNotes(const PlanOptions& options, Notes& notes) {
  for (size_t i = 0; i < options.tier_configs.size(); ++i) {
    if (!options.deployment.tiers[i].measured) continue;
    for (const std::string& folder : options.tier_configs[i].Texts("path")) {
      const std::string measured = NearestExisting(folder);
      if (measured == folder) continue;
      notes.push_back(absl::StrCat(folder, " does not exist, so ", measured, " was measured."));
    }
  }
}

void AddPoorFitNote(const plan::Plan& plan, Notes& notes) {
  const plan::PrefillCurve& curve = plan.deployment.prefill;
  for (const plan::PrefillPoint& point : plan.prefill) {
    const double fitted = curve.fixed_seconds + curve.Seconds(0, point.tokens);
    if (std::abs(fitted / point.seconds - 1) <= kNotableError) continue;
    notes.push_back(absl::StrCat("The prefill times fit no rising curve: at ", point.tokens,
                                 " tokens the best has ", plan::FormatSeconds(fitted), " for ",
                                 plan::FormatSeconds(point.seconds),
                                 ". Check them, or measure them again on an idle server."));
    return;
  }
}

void AddDefaultsNote(const std::vector<Setting>& given, Notes& notes) {
  std::vector<std::string> flags;
  for (const char* key : {"memory", "memory-bandwidth", "restore-overhead"}) {
    if (std::ranges::count(given, key, &Setting::key) > 0) continue;
    flags.push_back(absl::StrCat("--", key));
  }
  if (flags.empty()) return;
  notes.push_back(absl::StrCat("Given only by default: ", absl::StrJoin(flags, ", "), "."));
}

void AddWorkloadNotes(const plan::Plan& plan, Notes& notes) {
  const plan::Prediction& prediction = *plan.prediction;
  if (plan.baseline_seconds > 2 * prediction.modelled_baseline_seconds) {
    notes.push_back(absl::StrCat(
        "Prefill explains only ", plan::FormatSeconds(prediction.modelled_baseline_seconds),
        " of --baseline-ttft. The rest is kept in every scenario; if it is queueing, more "
        "prefills a second will shorten it, and the gain is larger than shown."));
  }
  if (prediction.unkeyed_share > kNotableError) {
    notes.push_back(absl::StrCat(plan::FormatShare(prediction.unkeyed_share),
                                 " of the trace's tokens lie beyond a prompt's ", "last whole ",
                                 kTraceChunkTokens,
                                 " and are taken never to repeat, so hit rates may be ",
                                 "higher. For prompts this short, use --users and --context."));
  }
  if (prediction.requests > plan::kCurveRequests) {
    notes.push_back(
        absl::StrCat("The capacity table is of the first ", plan::kCurveRequests, " requests."));
  }
}

void AddLongestPromptNotes(const plan::Plan& plan, Notes& notes) {
  const uint64_t tokens = plan.prediction->longest_input_tokens;
  const uint64_t known = std::ranges::max(plan.prefill, {}, &plan::PrefillPoint::tokens).tokens;
  if (tokens > 2 * known) {
    notes.push_back(absl::StrCat("Prefill is known up to ", known, " tokens, and extrapolated to ",
                                 tokens, "."));
  }
  // The comparison includes equality, because the answer needs a token too.
  if (plan.server_max_tokens && tokens >= *plan.server_max_tokens) {
    notes.push_back(absl::StrCat("The longest prompt has ", tokens,
                                 " tokens, which the server would refuse: its max_model_len is ",
                                 *plan.server_max_tokens, "."));
  }
  const uint64_t size_bytes = plan.deployment.kv.RestoredBytes(tokens);
  if (static_cast<double>(size_bytes) > plan.deployment.GpuBytes()) {
    notes.push_back(absl::StrCat("The longest prompt has ", FormatSize(size_bytes),
                                 " of KV, more than --gpu-kv, so the engine would refuse it."));
  }
}

}  // namespace

std::vector<std::string> NotesOn(const plan::Plan& plan, const PlanOptions& options,
                                 const std::vector<Setting>& given) {
  Notes notes;
  if (!plan::ComparedWithVllm(plan.model_type)) {
    notes.emplace_back(
        "This type of model is sized by the usual meaning of its fields, and has not been compared "
        "with vLLM. Check it against the 'GPU KV cache size' that vLLM logs.");
  }
  AddMissingFolderNotes(options, notes);
  if (plan.prefill.empty()) return notes;
  AddPoorFitNote(plan, notes);
  AddDefaultsNote(given, notes);
  if (!plan.prediction) return notes;
  AddWorkloadNotes(plan, notes);
  AddLongestPromptNotes(plan, notes);
  return notes;
}

}  // namespace kvloft
