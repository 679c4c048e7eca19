// Times kvloft against a baseline in interleaved rounds, so that drift in the machine's speed
// affects both alike.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace kvloft::bench {

// Moves the bytes once, checks them, and returns the time that the move took.
using Trial = std::function<absl::StatusOr<absl::Duration>()>;

struct Spread {
  double min = 0;
  double lower_quartile = 0;
  double median = 0;
  double upper_quartile = 0;
  double max = 0;
};

// `values` must not be empty.
double Quantile(std::vector<double> values, double share);
Spread SpreadOf(const std::vector<double>& values);
// Returns the spread of the ratios between values from the same round.
Spread SpreadOfRatios(const std::vector<double>& above, const std::vector<double>& below);

// One row of the benchmark's table. Each series has a value for every round.
struct Comparison {
  std::string name;
  std::string case_name;
  std::string unit = "B/s";
  // It is empty if kvloft could not be measured, and `note` then says why.
  std::vector<double> ours;
  // The other series may be empty.
  std::string baseline_name;
  std::vector<double> baseline;
  // The control is a second run of the baseline. Its ratio to the baseline shows the noise.
  std::vector<double> control;
  std::vector<double> fio;
  // The target applies to the median ratio or, without a baseline, to the median of `ours`.
  std::optional<double> at_least;
  std::optional<double> at_most;
  std::string note;
};

struct Contest {
  std::string name;
  std::string baseline_name;
  Trial ours;
  Trial baseline;
  Trial fio;  // It may be null.
};

// Runs one warm-up round and then `rounds` counted ones. The series are in bytes a second or,
// without `size_bytes`, in seconds. Returns Cancelled after an interrupt.
absl::StatusOr<Comparison> Compare(const Contest& contest, std::optional<uint64_t> size_bytes,
                                   uint32_t rounds);

// Returns the choice with the lowest median time over `passes` runs.
absl::StatusOr<uint32_t> Fastest(const std::string& label, const std::vector<uint32_t>& choices,
                                 uint32_t passes,
                                 absl::FunctionRef<absl::StatusOr<absl::Duration>(uint32_t)> time);

// Makes SIGINT, SIGTERM and SIGHUP set a flag instead of ending the process, so that it can clean
// up.
void CatchInterrupts();
absl::Status CheckNotInterrupted();

}  // namespace kvloft::bench
