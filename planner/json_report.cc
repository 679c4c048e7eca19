#include <nlohmann/json.hpp>

#include "planner/report.h"
#include "planner/tables.h"

namespace kvloft::plan {
namespace {

using OrderedJson = nlohmann::ordered_json;

template <typename Number>
OrderedJson OrNull(const std::optional<Number>& number) {
  return number ? OrderedJson(*number) : OrderedJson();
}

OrderedJson SizeJson(const Plan& plan) {
  const KvSize& kv = plan.deployment.kv;
  OrderedJson windows = OrderedJson::array();
  for (const auto& [tokens, each] : kv.bytes_per_token_by_window) {
    windows.push_back({{"tokens", tokens}, {"bytes_per_token", each}});
  }
  return {{"model", plan.model},
          {"model_type", plan.model_type},
          {"source", kGiven},
          {"bytes_per_token", kv.bytes_per_token},
          {"block_bytes", kv.block_tokens * kv.rank_bytes_per_token},
          {"block_tokens", kv.block_tokens},
          {"element_bytes", kv.element_bytes},
          {"attention_layers", kv.attention_layers},
          {"windows", windows},
          {"state_bytes", kv.state_bytes}};
}

OrderedJson TierJson(const std::string& name, uint64_t size_bytes, const StorageSpeed& speed,
                     const char* source) {
  return {{"name", name},
          {"source", source},
          {"size_bytes", size_bytes > 0 ? OrderedJson(size_bytes) : OrderedJson()},
          {"read_bytes_per_second", speed.read_bytes_per_second},
          {"write_bytes_per_second", OrNull(speed.write_bytes_per_second)},
          {"p50_seconds", OrNull(speed.p50_seconds)},
          {"p99_seconds", OrNull(speed.p99_seconds)}};
}

void AddPrefill(const Plan& plan, OrderedJson& json) {
  for (const PrefillPoint& point : plan.prefill) {
    json["prefill"].push_back({{"source", plan.prefill_measured ? kMeasured : kGiven},
                               {"tokens", point.tokens},
                               {"seconds", point.seconds}});
  }
  for (const Crossover& crossover : FindCrossovers(plan.deployment)) {
    json["crossovers"].push_back({{"tier", crossover.tier},
                                  {"source", kPredicted},
                                  {"crossover_tokens", OrNull(crossover.latency_tokens)},
                                  {"break_even_tokens", OrNull(crossover.break_even_tokens)}});
  }
}

void AddPrediction(const Plan& plan, OrderedJson& json) {
  const Prediction& prediction = *plan.prediction;
  json["workload"] = {{"source", kGiven},
                      {"requests", prediction.requests},
                      {"mean_input_tokens", prediction.mean_input_tokens},
                      {"replicas", plan.deployment.replicas},
                      {"gpu_kv_bytes", plan.deployment.gpu_kv_bytes},
                      {"restore_overhead_seconds", plan.deployment.restore_overhead_seconds},
                      {"baseline_ttft_seconds", OrNull(plan.baseline_seconds)}};
  json["thresholds"] = {{"source", kPredicted},
                        {"users", prediction.users},
                        {"first_used_tokens", OrNull(prediction.first_used_tokens)},
                        {"first_pays_tokens", OrNull(prediction.first_pays_tokens)},
                        {"best_hit_rate", prediction.best_hit_rate},
                        {"enough_bytes", prediction.enough_bytes}};
  for (const CapacityPoint& point : prediction.capacity_curve) {
    json["capacity"].push_back(
        {{"source", kPredicted}, {"size_bytes", point.size_bytes}, {"hit_rate", point.hit_rate}});
  }
  for (const Scenario& scenario : prediction.scenarios) {
    json["scenarios"].push_back({{"name", scenario.name},
                                 {"source", kPredicted},
                                 {"hit_rate", scenario.hit_rate()},
                                 {"gpu_hit_rate", scenario.gpu_hit_rate},
                                 {"memory_hit_rate", scenario.memory_hit_rate},
                                 {"tier_hit_rate", scenario.tier_hit_rate},
                                 {"mean_ttft_seconds", scenario.mean_ttft_seconds},
                                 {"requests_per_second", scenario.requests_per_second}});
  }
  const bool offload = prediction.recommended > 0;
  json["recommendation"] = {{"offload", offload},
                            {"scenario", prediction.scenarios[prediction.recommended].name},
                            {"text", Recommendation(plan)},
                            {"config", offload ? OrderedJson(DaemonConfig(plan)) : OrderedJson()}};
}

}  // namespace

std::string JsonReport(const Plan& plan) {
  const Deployment& deployment = plan.deployment;
  OrderedJson json = SizeJson(plan);
  json["tiers"].push_back(
      TierJson("memory", deployment.memory_bytes, {deployment.memory_bytes_per_second}, kGiven));
  for (const Candidate& tier : deployment.tiers) {
    json["tiers"].push_back(
        TierJson(tier.name, tier.size_bytes, tier.speed, tier.measured ? kMeasured : kGiven));
  }
  if (!plan.prefill.empty()) AddPrefill(plan, json);
  if (plan.prediction) AddPrediction(plan, json);
  json["notes"] = plan.notes;
  return json.dump(2, ' ', false, OrderedJson::error_handler_t::replace) + "\n";
}

}  // namespace kvloft::plan
