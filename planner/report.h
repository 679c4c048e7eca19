// A finished plan, as JSON, as tables for a terminal, and as one HTML page that loads nothing.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "planner/inputs.h"
#include "planner/prediction.h"

namespace kvloft::plan {

struct Plan {
  std::string model;
  std::string model_type;
  Deployment deployment;
  std::string memory_text;  // Its size, as the configuration is to spell it.
  // Without any, the plan ends with the sizes and the storage.
  std::vector<PrefillPoint> prefill;
  bool prefill_measured = false;
  std::optional<uint64_t> server_max_tokens;  // Of the server that was measured, if it says.
  std::optional<double> baseline_seconds;
  std::optional<Prediction> prediction;
  // What the reader must know to trust the figures.
  std::vector<std::string> notes;
};

// A sentence or two. There must be a prediction.
std::string Recommendation(const Plan& plan);
// YAML for `kvloft serve --config`. Empty unless offloading is recommended.
std::string DaemonConfig(const Plan& plan);

std::string JsonReport(const Plan& plan);
std::string TextReport(const Plan& plan);
std::string HtmlReport(const Plan& plan);

}  // namespace kvloft::plan
