#include "bench/scale.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "bench/index_growth.h"
#include "bench/prompt_rig.h"
#include "bench/tier_counters.h"
#include "common/status.h"
#include "workload/progress.h"
#include "workload/stopwatch.h"

namespace kvloft::bench {
namespace {

constexpr uint32_t kScaleKeys = 256;
constexpr uint32_t kScaleCallsPerRound = 9;
// The pool holds this many prompts, or a quarter of the smaller tier's.
constexpr uint32_t kPromptsInPool = 64;
// The stride is a prime, so that the walk over a tier's prompts is scattered and repeats none for a
// long time.
constexpr uint64_t kPromptStride = 2'654'435'761;
constexpr absl::Duration kProbeInterval = absl::Milliseconds(1);
constexpr double kLongestPauseSeconds = 0.005;

// A daemon whose disk tier holds the prompts from 0 to `prompts`, and is then full.
class FullTier {
 public:
  static absl::StatusOr<FullTier> Start(const ScaleOptions& options, uint32_t prompts,
                                        uint32_t prompts_in_pool) {
    KVLOFT_ASSIGN_OR_RETURN(PromptRig rig,
                            PromptRig::Start(options.machine, prompts_in_pool * kScaleKeys,
                                             prompts * kScaleKeys, kScaleKeys));
    return FullTier(std::move(rig), prompts, prompts_in_pool);
  }

  const PromptRig& rig() const { return rig_; }
  uint64_t chunks() const { return uint64_t{prompts_} * kScaleKeys; }

  absl::Status Fill() {
    ProgressBar progress("storing chunks", chunks());
    while (unused_ < prompts_) {
      KVLOFT_RETURN_IF_ERROR(CheckNotInterrupted());
      KVLOFT_RETURN_IF_ERROR(rig_.TimeStore(NewKeys()).status());
      if (unused_ % (prompts_in_pool_ / 2) == 0) KVLOFT_RETURN_IF_ERROR(rig_.client().Drain());
      progress.Show(unused_ * kScaleKeys);
    }
    return CheckFull();
  }

  absl::Status CheckFull() const {
    KVLOFT_RETURN_IF_ERROR(rig_.client().Drain());
    KVLOFT_ASSIGN_OR_RETURN(const std::vector<TierCounters> tiers, ReadTierCounters(rig_.client()));
    if (tiers.back().chunks == chunks()) return absl::OkStatus();
    return absl::UnknownError(absl::StrCat("the timing is void: the disk tier holds ",
                                           tiers.back().chunks, " of ", chunks(), " chunks"));
  }

  absl::StatusOr<absl::Duration> TimeHit() {
    KVLOFT_ASSIGN_OR_RETURN(const auto times, Restore());
    return times.first;
  }

  absl::StatusOr<absl::Duration> TimeLoad() {
    KVLOFT_ASSIGN_OR_RETURN(const auto times, Restore());
    return times.first + times.second;
  }

  absl::StatusOr<absl::Duration> TimeMiss() {
    const std::vector<Key> keys = NewKeys();
    KVLOFT_RETURN_IF_ERROR(rig_.Settle());
    KVLOFT_ASSIGN_OR_RETURN(const auto found, rig_.TimeLookup(keys, 0));
    KVLOFT_RETURN_IF_ERROR(rig_.Settle());
    return found.time;
  }

  // A store evicts a prompt, so no hit may be timed afterwards.
  absl::StatusOr<absl::Duration> TimeStore() {
    KVLOFT_ASSIGN_OR_RETURN(const absl::Duration time, rig_.TimeStore(NewKeys()));
    KVLOFT_RETURN_IF_ERROR(rig_.client().Drain());
    return time;
  }

 private:
  FullTier(PromptRig rig, uint32_t prompts, uint32_t prompts_in_pool)
      : rig_(std::move(rig)), prompts_(prompts), prompts_in_pool_(prompts_in_pool) {}

  std::vector<Key> NewKeys() { return PromptRig::Keys(unused_++, kScaleKeys); }

  // Returns the times of a lookup and of its load. It avoids the prompts that filling left in the
  // pool.
  absl::StatusOr<std::pair<absl::Duration, absl::Duration>> Restore() {
    const uint64_t prompt = ++restores_ * kPromptStride % (prompts_ - prompts_in_pool_);
    const std::vector<Key> keys = PromptRig::Keys(prompt, kScaleKeys);
    KVLOFT_RETURN_IF_ERROR(rig_.Settle());
    KVLOFT_ASSIGN_OR_RETURN(const auto found, rig_.TimeLookup(keys, kScaleKeys));
    KVLOFT_ASSIGN_OR_RETURN(const absl::Duration load_time, rig_.TimeLoad(found.hit, keys));
    KVLOFT_RETURN_IF_ERROR(found.hit.Release());
    return std::pair(found.time, load_time);
  }

  PromptRig rig_;
  uint32_t prompts_;
  uint32_t prompts_in_pool_;
  uint64_t unused_ = 0;  // The first prompt that the daemon has not seen.
  uint64_t restores_ = 0;
};

// Latencies in seconds: of lookups to a daemon that is being filled and, as a control, of empty
// calls to an idle one.
struct PauseProbes {
  absl::Status Take(const client::Cache& cache, const PromptRig& idle) {
    const Stopwatch watch;
    KVLOFT_RETURN_IF_ERROR(cache.Lookup({Key{}}).status());
    lookups.push_back(absl::ToDoubleSeconds(watch.elapsed()));
    KVLOFT_ASSIGN_OR_RETURN(const absl::Duration time, idle.TimeEmptyCall());
    empty_calls.push_back(absl::ToDoubleSeconds(time));
    return absl::OkStatus();
  }

  std::vector<double> lookups;
  std::vector<double> empty_calls;
};

absl::StatusOr<PauseProbes> FillAndProbe(FullTier& tier, const PromptRig& idle) {
  KVLOFT_ASSIGN_OR_RETURN(const auto client,
                          client::Client::Connect(tier.rig().daemon().address()));
  KVLOFT_ASSIGN_OR_RETURN(const auto cache, client.Open("probes", PromptRig::kChunkBytes, 1));
  // Discard the first probe, which also attaches.
  KVLOFT_RETURN_IF_ERROR(PauseProbes().Take(cache, idle));
  PauseProbes probes;
  absl::Status probed;
  std::jthread prober([&](const std::stop_token& stop) {
    do {
      probed = probes.Take(cache, idle);
      absl::SleepFor(kProbeInterval);
    } while (probed.ok() && !stop.stop_requested());
  });
  KVLOFT_RETURN_IF_ERROR(tier.Fill());
  prober.request_stop();
  prober.join();
  KVLOFT_RETURN_IF_ERROR(probed);
  return probes;
}

Comparison PauseRow(std::string case_name, const std::vector<double>& seconds) {
  const auto long_ones =
      std::ranges::count_if(seconds, [](double each) { return each > kLongestPauseSeconds; });
  return {.name = "longest pause",
          .case_name = std::move(case_name),
          .unit = "s",
          .ours = {std::ranges::max(seconds)},
          .at_most = kLongestPauseSeconds,
          .note = absl::StrFormat("%d of %d took over 5 ms; 99.9%% took under %.2f ms", long_ones,
                                  seconds.size(), 1e3 * Quantile(seconds, 0.999))};
}

absl::Status AddCallRows(FullTier& large, FullTier& small, uint32_t rounds,
                         std::vector<Comparison>& rows) {
  using Timing = absl::StatusOr<absl::Duration> (FullTier::*)();
  const auto trial = [](FullTier& tier, Timing timing) {
    return
        [&tier, timing] { return MedianOf(kScaleCallsPerRound, [&] { return (tier.*timing)(); }); };
  };
  for (const auto& [what, timing] : {std::pair<const char*, Timing>("a hit", &FullTier::TimeHit),
                                     {"a miss", &FullTier::TimeMiss},
                                     {"a hit and its load", &FullTier::TimeLoad},
                                     {"a store", &FullTier::TimeStore}}) {
    const Contest contest{.name = absl::StrCat(large.chunks(), " chunks"),
                          .baseline_name = absl::StrCat(small.chunks(), " chunks"),
                          .ours = trial(large, timing),
                          .baseline = trial(small, timing)};
    KVLOFT_ASSIGN_OR_RETURN(Comparison row, Compare(contest, std::nullopt, rounds));
    row.case_name = absl::StrCat(kScaleKeys, " keys, ", what);
    row.at_most = 1.3;
    rows.push_back(std::move(row));
  }
  return absl::OkStatus();
}

absl::StatusOr<Comparison> MemoryRow(const FullTier& tier) {
  KVLOFT_RETURN_IF_ERROR(tier.CheckFull());
  const uint64_t size_bytes = tier.rig().daemon().PrivateBytes();
  return Comparison{.name = "memory outside the pool",
                    .case_name = absl::StrCat(tier.chunks(), " chunks"),
                    .unit = "B",
                    .ours = {static_cast<double>(size_bytes)},
                    .at_most = 64 * kMiB + 256 * tier.chunks(),
                    .note = absl::StrCat(size_bytes / tier.chunks(), " bytes a chunk in all")};
}

}  // namespace

absl::StatusOr<std::vector<Comparison>> MeasureScale(const ScaleOptions& options) {
  CatchInterrupts();
  const uint32_t prompts = (options.chunks + kScaleKeys - 1) / kScaleKeys;
  const uint32_t fewer = (prompts + 9) / 10;
  const uint32_t in_pool = std::min(kPromptsInPool, fewer / 4);
  KVLOFT_ASSIGN_OR_RETURN(FullTier large, FullTier::Start(options, prompts, in_pool));
  KVLOFT_ASSIGN_OR_RETURN(FullTier small, FullTier::Start(options, fewer, in_pool));
  std::vector<Comparison> rows = {
      PauseRow("a store in the index, CPU time", TimeIndexGrowth(prompts, kScaleKeys))};
  KVLOFT_ASSIGN_OR_RETURN(const PauseProbes probes, FillAndProbe(large, small.rig()));
  rows.push_back(PauseRow("a lookup while the tier fills", probes.lookups));
  rows.push_back(PauseRow("control: an idle daemon", probes.empty_calls));
  rows.back().at_most.reset();
  KVLOFT_RETURN_IF_ERROR(small.Fill());
  KVLOFT_RETURN_IF_ERROR(AddCallRows(large, small, options.rounds, rows));
  for (const FullTier* tier : {&small, &large}) {
    KVLOFT_ASSIGN_OR_RETURN(rows.emplace_back(), MemoryRow(*tier));
  }
  return rows;
}

}  // namespace kvloft::bench
