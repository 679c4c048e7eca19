#include "planner/tables.h"

#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace kvloft::plan {
namespace {

std::string Bytes(uint64_t size_bytes) {
  return absl::StrCat(FormatSize(size_bytes), " (", size_bytes, ")");
}

std::string Speed(std::optional<double> bytes_per_second) {
  return bytes_per_second ? absl::StrFormat("%.2f GB/s", *bytes_per_second / 1e9) : "-";
}

std::string Time(std::optional<double> seconds) { return seconds ? FormatSeconds(*seconds) : "-"; }

std::string Tokens(std::optional<uint64_t> tokens, const char* otherwise) {
  return tokens ? absl::StrCat(*tokens, " tokens") : otherwise;
}

Table SizeTable(const Plan& plan) {
  const KvSize& kv = plan.deployment.kv;
  Table table{"KV size", {{"From config.json", "Value", "Source"}}};
  const auto add = [&](const std::string& what, const std::string& value) {
    table.rows.push_back({what, value, kGiven});
  };
  add("Layers with KV", absl::StrCat(kv.attention_layers));
  add("Bytes in an element", absl::StrCat(kv.element_bytes));
  add("A token, whole model", Bytes(kv.bytes_per_token));
  for (const auto& [window, each] : kv.bytes_per_token_by_window) {
    add(absl::StrCat("Of that, in windows of ", window, " tokens"), Bytes(each));
  }
  if (kv.state_bytes > 0) add("Recurrent state of a prompt", Bytes(kv.state_bytes));
  const std::string block = absl::StrCat("A block of ", kv.block_tokens, " tokens, ");
  add(block + "whole model", Bytes(kv.block_tokens * kv.bytes_per_token));
  add(block + "one rank", Bytes(kv.block_tokens * kv.rank_bytes_per_token));
  return table;
}

Table StorageTable(const Deployment& deployment) {
  Table table{"Tiers",
              {{"Tier", "Size (given)", "Reads", "Writes", "Read p50", "Read p99", "Source"},
               {"memory", FormatSize(deployment.memory_bytes),
                Speed(deployment.memory_bytes_per_second), "-", "-", "-", kGiven}}};
  for (const Candidate& tier : deployment.tiers) {
    const StorageSpeed& speed = tier.speed;
    table.rows.push_back({tier.name, tier.size_bytes > 0 ? FormatSize(tier.size_bytes) : "-",
                          Speed(speed.read_bytes_per_second), Speed(speed.write_bytes_per_second),
                          Time(speed.p50_seconds), Time(speed.p99_seconds),
                          tier.measured ? kMeasured : kGiven});
  }
  return table;
}

Table PrefillTable(const Plan& plan) {
  Table table{"Prefill", {{"Prompt", "Time to first token", "Source"}}};
  for (const PrefillPoint& point : plan.prefill) {
    table.rows.push_back({Tokens(point.tokens, ""), FormatSeconds(point.seconds),
                          plan.prefill_measured ? kMeasured : kGiven});
  }
  return table;
}

Table CrossoverTable(const Deployment& deployment) {
  Table table{"Crossover",
              {{"Tier", "Prefill outlasts p99 from", "Restoring beats prefill from", "Source"}}};
  for (const Crossover& crossover : FindCrossovers(deployment)) {
    table.rows.push_back({crossover.tier, Tokens(crossover.latency_tokens, "-"),
                          Tokens(crossover.break_even_tokens, "never"), kPredicted});
  }
  return table;
}

Table WorkloadTable(const Plan& plan) {
  const Deployment& deployment = plan.deployment;
  const Prediction& prediction = *plan.prediction;
  const std::string users = absl::StrCat(" for ", prediction.users, " users");
  Table table{
      "Workload",
      {{"Figure", "Value", "Source"},
       {"Requests", absl::StrCat(prediction.requests), kGiven},
       {"Mean prompt", Tokens(std::llround(prediction.mean_input_tokens), ""), kGiven},
       {"Replicas", absl::StrCat(deployment.replicas), kGiven},
       {"KV memory of each GPU", FormatSize(deployment.gpu_kv_bytes), kGiven},
       {"Overhead of a restore", FormatSeconds(deployment.restore_overhead_seconds), kGiven},
       {"Hit rate without bounds", FormatShare(prediction.best_hit_rate), kPredicted}}};
  if (prediction.users == 0) return table;
  table.rows.push_back({"Context at which offload is first used" + users,
                        Tokens(prediction.first_used_tokens, "never"), kPredicted});
  table.rows.push_back({"Context at which it first pays" + users,
                        Tokens(prediction.first_pays_tokens, "never"), kPredicted});
  return table;
}

Table ScenarioTable(const Plan& plan) {
  Table table{
      "Scenarios",
      {{"Scenario", "Hit rate", "GPU", "Memory", "Tier", "Mean TTFT", "Prefills/s", "Source"}}};
  for (const Scenario& scenario : plan.prediction->scenarios) {
    const bool anchor = plan.baseline_seconds && table.rows.size() == 1;
    table.rows.push_back({scenario.name, FormatShare(scenario.hit_rate()),
                          FormatShare(scenario.gpu_hit_rate), FormatShare(scenario.memory_hit_rate),
                          FormatShare(scenario.tier_hit_rate),
                          FormatSeconds(scenario.mean_ttft_seconds),
                          absl::StrFormat("%.2f", scenario.requests_per_second),
                          anchor ? "predicted; TTFT given" : kPredicted});
  }
  return table;
}

Table CapacityTable(const Prediction& prediction) {
  Table table{"Capacity", {{"One tier of", "Hit rate, with the GPU's", "Source"}}};
  for (const CapacityPoint& point : prediction.capacity_curve) {
    table.rows.push_back({FormatSize(point.size_bytes), FormatShare(point.hit_rate), kPredicted});
  }
  return table;
}

}  // namespace

std::string FormatSeconds(double seconds) {
  return seconds < 0.9995 ? absl::StrFormat("%.3g ms", 1e3 * seconds)
                          : absl::StrFormat("%.2f s", seconds);
}

std::string FormatShare(double share) { return absl::StrFormat("%.1f%%", 100 * share); }

std::vector<Table> TablesOf(const Plan& plan) {
  std::vector<Table> tables = {SizeTable(plan)};
  if (!plan.deployment.tiers.empty() || !plan.prefill.empty()) {
    tables.push_back(StorageTable(plan.deployment));
  }
  if (!plan.prefill.empty()) {
    tables.insert(tables.end(), {PrefillTable(plan), CrossoverTable(plan.deployment)});
  }
  if (plan.prediction) {
    tables.insert(tables.end(),
                  {WorkloadTable(plan), CapacityTable(*plan.prediction), ScenarioTable(plan)});
  }
  return tables;
}

}  // namespace kvloft::plan
