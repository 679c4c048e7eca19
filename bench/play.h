// `kvloft-bench play`: sends a trace's requests to an OpenAI-compatible server at an even pace.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "workload/trace.h"

namespace kvloft::bench {

struct PlayOptions {
  std::string server;
  std::string served_model;
  double load = 0.65;  // The pace, as a share of the service rate.
  // If it is not given, the service rate is measured on the first `sample_requests`, with different
  // tokens.
  std::optional<double> service_rate;
  uint64_t sample_requests = 64;
  uint32_t sample_concurrency = 8;
  uint64_t max_output_tokens = 1 << 20;
  // The seed selects the tokens. With 0, they are new to every cache.
  uint64_t seed = 0;
};

struct PlayResult {
  uint64_t requests = 0;
  uint64_t input_tokens = 0;
  // Both rates are in requests a second.
  double service_rate = 0;
  double rate = 0;
  // It covers all of the server's caches, and is set if the server reports it.
  std::optional<double> hit_rate;
  double mean_ttft_seconds = 0;
  double p50_ttft_seconds = 0;
  double p99_ttft_seconds = 0;
  // The share of the time to first token during which an earlier request was still waiting for its
  // own.
  double queued_share = 0;
  std::vector<std::string> warnings;
};

absl::StatusOr<PlayResult> Play(absl::Span<const TraceRequest> trace, const PlayOptions& options);

}  // namespace kvloft::bench
