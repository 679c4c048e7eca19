#include "bench/comparison.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <csignal>
#include <utility>

#include "common/status.h"
#include "workload/progress.h"
#include "workload/stopwatch.h"

namespace kvloft::bench {
namespace {

std::atomic<bool> interrupted = false;

}  // namespace

double Quantile(std::vector<double> values, double share) {
  std::ranges::sort(values);
  const double place = share * (values.size() - 1);
  const auto below = static_cast<size_t>(place);
  return std::lerp(values[below], values[std::min(below + 1, values.size() - 1)], place - below);
}

Spread SpreadOf(const std::vector<double>& values) {
  return {Quantile(values, 0), Quantile(values, 0.25), Quantile(values, 0.5),
          Quantile(values, 0.75), Quantile(values, 1)};
}

Spread SpreadOfRatios(const std::vector<double>& above, const std::vector<double>& below) {
  std::vector<double> ratios(above.size());
  std::ranges::transform(above, below, ratios.begin(), std::divides<>());
  return SpreadOf(ratios);
}

absl::StatusOr<Comparison> Compare(const Contest& contest, std::optional<uint64_t> size_bytes,
                                   uint32_t rounds) {
  Comparison result{.name = contest.name,
                    .unit = size_bytes ? "B/s" : "s",
                    .baseline_name = contest.baseline_name};
  using Entry = std::pair<const Trial*, std::vector<double>*>;
  std::array order = {Entry{&contest.fio, &result.fio}, Entry{&contest.ours, &result.ours},
                      Entry{&contest.baseline, &result.baseline},
                      Entry{&contest.baseline, &result.control}};
  ProgressBar progress(contest.name, rounds + 1);
  for (uint32_t round = 0; round <= rounds; ++round) {
    progress.Show(round);
    for (const auto& [trial, series] : order) {
      if (!*trial) continue;
      KVLOFT_RETURN_IF_ERROR(CheckNotInterrupted());
      const absl::StatusOr<absl::Duration> time = (*trial)();
      if (!time.ok()) return WithContext(contest.name, time.status());
      if (round == 0) continue;
      series->push_back(size_bytes ? BytesPerSecond(*size_bytes, *time)
                                   : absl::ToDoubleSeconds(*time));
    }
    // Swap kvloft and the control for the next round. The baseline stays between the two.
    std::swap(order[1], order[3]);
  }
  return result;
}

absl::StatusOr<uint32_t> Fastest(const std::string& label, const std::vector<uint32_t>& choices,
                                 uint32_t passes,
                                 absl::FunctionRef<absl::StatusOr<absl::Duration>(uint32_t)> time) {
  std::vector<std::vector<double>> seconds(choices.size());
  ProgressBar progress(label, passes);
  for (uint32_t pass = 0; pass < passes; ++pass) {
    progress.Show(pass);
    for (size_t i = 0; i < choices.size(); ++i) {
      KVLOFT_RETURN_IF_ERROR(CheckNotInterrupted());
      KVLOFT_ASSIGN_OR_RETURN(const absl::Duration taken, time(choices[i]));
      seconds[i].push_back(absl::ToDoubleSeconds(taken));
    }
  }
  const auto median = [](const std::vector<double>& series) { return SpreadOf(series).median; };
  return choices[std::ranges::min_element(seconds, {}, median) - seconds.begin()];
}

void CatchInterrupts() {
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    std::signal(number, [](int) { interrupted = true; });
  }
}

absl::Status CheckNotInterrupted() {
  return interrupted ? absl::CancelledError("interrupted") : absl::OkStatus();
}

}  // namespace kvloft::bench
