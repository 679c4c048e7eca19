// Formats a finished plan as JSON, as tables for a terminal, or as one self-contained HTML page.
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
  std::string memory_text;  // The pool's size, spelled for the configuration file.
  // If there are no points, the plan covers only the KV size and the storage.
  std::vector<PrefillPoint> prefill;
  bool prefill_measured = false;
  // The limit of the measured server, if it reports one.
  std::optional<uint64_t> server_max_tokens;
  std::optional<double> baseline_seconds;
  std::optional<Prediction> prediction;
  // Caveats that the reader needs in order to trust the figures.
  std::vector<std::string> notes;
};

// Returns a sentence or two of advice. The plan must have a prediction.
std::string Recommendation(const Plan& plan);
// Returns YAML for `kvloft serve --config`, or nothing unless offloading is recommended.
std::string DaemonConfig(const Plan& plan);

std::string JsonReport(const Plan& plan);
std::string TextReport(const Plan& plan);
std::string HtmlReport(const Plan& plan);

}  // namespace kvloft::plan
