#include "bench/lookup.h"

#include <algorithm>
#include <array>
#include <optional>

#include "bench/prompt_rig.h"
#include "common/status.h"
#include "workload/stopwatch.h"

namespace kvloft::bench {
namespace {

constexpr uint32_t kShortKeys = 256;
// For each prompt length, we store as many chunks as this many long prompts have. The prompts are
// used in rotation, so that none is still in the CPU's cache.
constexpr uint32_t kLongPrompts = 2;
constexpr uint32_t kShortCallsPerRound = 101;
constexpr uint32_t kLongCallsPerRound = 9;

// The stored prompts of one length.
struct HeldPrompts {
  const std::vector<Key>& Next() { return keys[next++ % keys.size()]; }

  uint32_t length = 0;
  uint32_t calls_per_round = 0;
  std::optional<double> target;
  std::vector<std::vector<Key>> keys;
  size_t next = 0;
};

class LookupBench {
 public:
  LookupBench(PromptRig rig, uint32_t rounds) : rig_(std::move(rig)), rounds_(rounds) {}

  absl::Status Store(HeldPrompts& prompts, uint32_t chunks) {
    while (prompts.keys.size() * prompts.length < chunks) {
      KVLOFT_RETURN_IF_ERROR(CheckNotInterrupted());
      prompts.keys.push_back(PromptRig::Keys(++prompt_, prompts.length));
      KVLOFT_RETURN_IF_ERROR(rig_.TimeStore(prompts.keys.back()).status());
    }
    return rig_.client().Drain();
  }

  absl::Status AddRows(HeldPrompts& prompts, std::vector<Comparison>& rows) {
    KVLOFT_ASSIGN_OR_RETURN(rows.emplace_back(), Row(prompts, "a hit", &LookupBench::TimeHit));
    rows.back().at_most = prompts.target;
    KVLOFT_ASSIGN_OR_RETURN(rows.emplace_back(), Row(prompts, "a miss", &LookupBench::TimeMiss));
    KVLOFT_ASSIGN_OR_RETURN(rows.emplace_back(),
                            Row(prompts, "a hit and its release", &LookupBench::TimeWithRelease));
    rows.back().note = "two calls, and all that the daemon does after its answer";
    return absl::OkStatus();
  }

 private:
  using Timing = absl::StatusOr<absl::Duration> (LookupBench::*)(HeldPrompts&);

  absl::StatusOr<Comparison> Row(HeldPrompts& prompts, absl::string_view what, Timing timing) {
    const Contest contest{
        .name = "lookup",
        .baseline_name = "empty call",
        .ours =
            [&] {
              return MedianOf(prompts.calls_per_round, [&] { return (this->*timing)(prompts); });
            },
        .baseline = [&] { return MedianOf(kShortCallsPerRound, [&] { return TimeEmpty(); }); }};
    KVLOFT_ASSIGN_OR_RETURN(Comparison row, Compare(contest, std::nullopt, rounds_));
    row.case_name = absl::StrCat(prompts.length, " keys, ", what);
    return row;
  }

  absl::StatusOr<absl::Duration> TimeEmpty() {
    KVLOFT_RETURN_IF_ERROR(rig_.Settle());
    return rig_.TimeEmptyCall();
  }

  absl::StatusOr<absl::Duration> TimeHit(HeldPrompts& prompts) {
    KVLOFT_RETURN_IF_ERROR(rig_.Settle());
    KVLOFT_ASSIGN_OR_RETURN(const auto found, rig_.TimeLookup(prompts.Next(), prompts.length));
    KVLOFT_RETURN_IF_ERROR(found.hit.Release());
    return found.time;
  }

  absl::StatusOr<absl::Duration> TimeMiss(HeldPrompts& prompts) {
    const std::vector<Key> keys = PromptRig::Keys(++prompt_, prompts.length);
    KVLOFT_RETURN_IF_ERROR(rig_.Settle());
    KVLOFT_ASSIGN_OR_RETURN(const auto found, rig_.TimeLookup(keys, 0));
    KVLOFT_RETURN_IF_ERROR(rig_.Settle());
    return found.time;
  }

  absl::StatusOr<absl::Duration> TimeWithRelease(HeldPrompts& prompts) {
    KVLOFT_RETURN_IF_ERROR(rig_.Settle());
    KVLOFT_ASSIGN_OR_RETURN(const auto found, rig_.TimeLookup(prompts.Next(), prompts.length));
    const Stopwatch watch;
    KVLOFT_RETURN_IF_ERROR(found.hit.Release());
    return found.time + watch.elapsed();
  }

  PromptRig rig_;
  const uint32_t rounds_;
  uint64_t prompt_ = 0;
};

}  // namespace

absl::StatusOr<std::vector<Comparison>> MeasureLookups(const LookupBenchOptions& options) {
  CatchInterrupts();
  const bool as_targeted = options.long_keys == LookupBenchOptions().long_keys;
  std::array lengths = {HeldPrompts{kShortKeys, kShortCallsPerRound, 1.5},
                        HeldPrompts{options.long_keys, kLongCallsPerRound,
                                    as_targeted ? std::optional(30.0) : std::nullopt}};
  const uint32_t chunks = kLongPrompts * options.long_keys;
  const uint64_t room = lengths.size() * chunks + kShortKeys;
  KVLOFT_ASSIGN_OR_RETURN(PromptRig rig, PromptRig::Start(options.machine, room, room,
                                                          std::max(options.long_keys, kShortKeys)));
  LookupBench bench(std::move(rig), options.rounds);
  std::vector<Comparison> rows;
  for (HeldPrompts& prompts : lengths) KVLOFT_RETURN_IF_ERROR(bench.Store(prompts, chunks));
  for (HeldPrompts& prompts : lengths) KVLOFT_RETURN_IF_ERROR(bench.AddRows(prompts, rows));
  return rows;
}

}  // namespace kvloft::bench
