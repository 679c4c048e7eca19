#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/printable.h"
#include "planner/report.h"
#include "planner/tables.h"

namespace kvloft::plan {
namespace {

std::string Columns(const Table& table) {
  std::vector<int> widths(table.rows[0].size());
  for (const auto& row : table.rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max<int>(widths[i], row[i].size());
  }
  std::string text = absl::StrCat("\n", table.title, "\n");
  for (const auto& row : table.rows) {
    absl::StrAppendFormat(&text, "  %-*s", widths[0], row[0]);
    for (size_t i = 1; i + 1 < row.size(); ++i) {
      absl::StrAppendFormat(&text, "  %*s", widths[i], row[i]);
    }
    absl::StrAppend(&text, "  ", row.back(), "\n");
  }
  return text;
}

std::string WhyNot(const Prediction& prediction) {
  const double gpu_hit_rate = prediction.scenarios[0].hit_rate();
  if (prediction.best_hit_rate < kWorthwhileGain) {
    return absl::StrCat("only ", FormatShare(prediction.best_hit_rate),
                        " of the tokens come twice");
  }
  if (prediction.best_hit_rate - gpu_hit_rate < 0.01) {
    return "the GPU's own cache already serves what is used again";
  }
  return absl::StrFormat(
      "none of these tiers takes %.0f%% off the time to first token. The capacity and crossover "
      "tables show whether a larger or a faster one would",
      100 * kWorthwhileGain);
}

}  // namespace

std::string Recommendation(const Plan& plan) {
  const Prediction& prediction = *plan.prediction;
  if (prediction.recommended == 0) return absl::StrCat("Do not offload: ", WhyNot(prediction), ".");
  const Scenario& none = prediction.scenarios[0];
  const Scenario& chosen = prediction.scenarios[prediction.recommended];
  return absl::StrCat(
      "Offload to ", chosen.name, ": mean time to first token is predicted to fall ", "from ",
      FormatSeconds(none.mean_ttft_seconds), " to ", FormatSeconds(chosen.mean_ttft_seconds),
      ", and the hit rate to rise from ", FormatShare(none.hit_rate()), " to ",
      FormatShare(chosen.hit_rate()), ". A tier beyond ", FormatSize(prediction.enough_bytes),
      " adds little on this workload.");
}

std::string DaemonConfig(const Plan& plan) {
  if (!plan.prediction || plan.prediction->recommended == 0) return "";
  const Deployment& deployment = plan.deployment;
  std::string yaml =
      absl::StrCat("memory: ", plan.memory_text, "\npolicy: ", NameOf(deployment.policy), "\n");
  if (const size_t chosen = plan.prediction->recommended; chosen >= 2) {
    absl::StrAppend(&yaml, "tiers:\n  - ", deployment.tiers[chosen - 2].yaml, "\n");
  }
  return yaml;
}

std::string TextReport(const Plan& plan) {
  std::string text = absl::StrCat("Plan for ", Printable(plan.model));
  if (!plan.model_type.empty()) absl::StrAppend(&text, " (", Printable(plan.model_type), ")");
  text += "\n";
  for (const Table& table : TablesOf(plan)) text += Columns(table);
  if (!plan.notes.empty()) text += "\nNotes\n";
  for (const std::string& note : plan.notes) absl::StrAppend(&text, "  ", Printable(note), "\n");
  if (plan.prediction) absl::StrAppend(&text, "\n", Recommendation(plan), "\n");
  if (const std::string config = DaemonConfig(plan); !config.empty()) {
    absl::StrAppend(&text, "\n# For kvloft serve --config\n", config);
  }
  return text;
}

}  // namespace kvloft::plan
