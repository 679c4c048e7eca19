// The flags of `kvloft plan`, parsed and validated.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "planner/inputs.h"
#include "server/config/settings.h"
#include "server/tiers/tier_config.h"

namespace kvloft {

struct PlanOptions {
  std::string model;
  plan::EngineSetup engine;
  // It still lacks the KV size, the prefill curve and the speeds that have to be measured.
  plan::Deployment deployment;
  std::vector<TierConfig> tier_configs;  // There is one for each candidate.
  plan::ProbeOptions probe;

  std::vector<plan::PrefillPoint> prefill;
  std::string server;
  std::string served_model;

  std::string trace;
  plan::Users users;
  std::optional<double> baseline_seconds;

  std::string html_path;
  std::string config_path;
};

// Every error is InvalidArgument.
absl::StatusOr<PlanOptions> ReadPlanOptions(const std::vector<Setting>& settings);

}  // namespace kvloft
