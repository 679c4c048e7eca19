#include "bench/crowds.h"

#include <algorithm>
#include <atomic>
#include <thread>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "common/status.h"
#include "workload/progress.h"
#include "workload/stopwatch.h"

namespace kvloft::bench {
namespace {

constexpr uint32_t kClients = 64;
constexpr absl::Duration kPauseBetweenLoads = absl::Milliseconds(2);

// Loads one chunk after another, each as its own prompt, at least once and for as long as `go_on`
// returns true. Returns the seconds that each load took.
absl::StatusOr<std::vector<double>> LoadSingly(const Engine& engine, const Prefix& chunks,
                                               absl::FunctionRef<bool()> go_on) {
  std::vector<double> seconds;
  do {
    KVLOFT_ASSIGN_OR_RETURN(const absl::Duration time,
                            engine.TimeLookupAndLoad(chunks.Part(seconds.size(), 1)));
    seconds.push_back(absl::ToDoubleSeconds(time));
  } while (seconds.size() < chunks.keys.size() && go_on());
  return seconds;
}

// Measures small loads from disk while the cascade saturates the drive. The loads cycle through the
// first `probes` chunks of set 0. That is more than the half of the pool that promoted chunks may
// fill, so no load finds its chunk still in the pool.
class Saturation {
 public:
  Saturation(const Rig& rig, uint32_t probes) : rig_(rig), probes_(probes) {}

  // With pauses the loads take longer, so fewer are made. Otherwise they would outlast the write
  // backlog.
  absl::StatusOr<Comparison> Measure(const std::string& name, absl::Duration pause,
                                     uint32_t rounds) {
    pause_ = pause;
    loads_ = probes_ / (pause == absl::ZeroDuration() ? 3 : 6);
    ran_dry_ = 0;
    write_rates_.clear();
    KVLOFT_ASSIGN_OR_RETURN(Comparison row,
                            Compare({name, "an idle tier", [&] { return TimeP99(true); },
                                     [&] { return TimeP99(false); }},
                                    std::nullopt, rounds));
    row.at_most = 2;
    row.note = Note();
    return row;
  }

 private:
  absl::StatusOr<absl::Duration> TimeP99(bool saturated) {
    const Prefix chunks = rig_.sets().Whole(0).Part(next_probe_, loads_);
    next_probe_ = (next_probe_ + loads_) % probes_;
    if (saturated) {
      KVLOFT_RETURN_IF_ERROR(rig_.engine().TimeStore(rig_.sets().Whole(++newest_)).status());
    }
    rig_.memory().Erase(chunks);
    std::vector<double> seconds;
    KVLOFT_RETURN_IF_ERROR(rig_.ExpectFrom(Rig::kBelowPool, [&]() -> absl::StatusOr<Rig::Loaded> {
      KVLOFT_ASSIGN_OR_RETURN(const TierCounters before, rig_.Counters(Rig::kBelowPool));
      const Stopwatch watch;
      KVLOFT_ASSIGN_OR_RETURN(seconds, LoadSingly(rig_.engine(), chunks, [&] {
                                absl::SleepFor(pause_);
                                return true;
                              }));
      KVLOFT_ASSIGN_OR_RETURN(const TierCounters after, rig_.Counters(Rig::kBelowPool));
      if (saturated) {
        ran_dry_ += after.backlog_bytes == 0;
        write_rates_.push_back(
            BytesPerSecond(after.written_bytes - before.written_bytes, watch.elapsed()));
      }
      return Rig::Loaded{loads_, loads_ * rig_.sets().chunk_bytes};
    }));
    KVLOFT_RETURN_IF_ERROR(rig_.memory().Check(chunks));
    KVLOFT_RETURN_IF_ERROR(rig_.client().Drain());
    return absl::Seconds(Quantile(seconds, 0.99));
  }

  std::string Note() const {
    return absl::StrFormat(
        "%d loads of one chunk a round, while the cascade wrote %.2f GB/s%s", loads_,
        Quantile(write_rates_, 0.5) / 1e9,
        ran_dry_ == 0 ? "" : absl::StrFormat("; its backlog ran out in %d rounds", ran_dry_));
  }

  const Rig& rig_;
  const uint32_t probes_;  // It is a multiple of 6.
  absl::Duration pause_;
  uint32_t loads_ = 0;
  uint32_t next_probe_ = 0;
  uint32_t newest_ = 1;
  uint32_t ran_dry_ = 0;
  std::vector<double> write_rates_;
};

// Runs one large load, and a second engine's small loads for as long as it lasts. Adds a round to
// `row`.
absl::Status Overtake(const Rig& rig, const Prefix& large, const Engine& other, const Prefix& small,
                      size_t tier, Comparison& row) {
  std::vector<double> seconds;
  absl::StatusOr<absl::Duration> large_time;
  rig.memory().Erase(large);
  other.memory()->Erase(small);
  KVLOFT_RETURN_IF_ERROR(rig.ExpectFrom(tier, [&]() -> absl::StatusOr<Rig::Loaded> {
    std::atomic<bool> loading = true;
    const std::jthread loader([&] {
      large_time = rig.engine().TimeLookupAndLoad(large);
      loading = false;
    });
    const auto pause = [&] {
      absl::SleepFor(kPauseBetweenLoads);
      return loading.load();
    };
    pause();
    KVLOFT_ASSIGN_OR_RETURN(seconds, LoadSingly(other, small, pause));
    return Rig::Loaded{large.keys.size() + seconds.size(), rig.sets().size_bytes()};
  }));
  KVLOFT_RETURN_IF_ERROR(large_time.status());
  KVLOFT_RETURN_IF_ERROR(rig.memory().Check(large));
  KVLOFT_RETURN_IF_ERROR(other.memory()->Check(small.Part(0, seconds.size())));
  row.ours.push_back(Quantile(seconds, 0.99));
  row.baseline.push_back(absl::ToDoubleSeconds(*large_time));
  return absl::OkStatus();
}

// Round r uses the large set `large_sets[r % n]`, and the small set whose number is kSmallSets
// higher.
constexpr uint32_t kSmallSets = 100;

absl::StatusOr<Comparison> CompareBehind(const Rig& rig, const Engine& other,
                                         const std::vector<uint32_t>& large_sets, size_t tier,
                                         uint32_t rounds) {
  Comparison row{
      .name = absl::StrCat("small load behind a large one, ", tier == Rig::kPool ? "pool" : "disk"),
      .unit = "s",
      .baseline_name = "the large load",
      .at_most = 0.1};
  Comparison left_out;
  ProgressBar progress(row.name, rounds + 1);
  for (uint32_t round = 0; round <= rounds; ++round) {
    progress.Show(round);
    KVLOFT_RETURN_IF_ERROR(CheckNotInterrupted());
    const uint32_t set = large_sets[round % large_sets.size()];
    const Prefix small = other.memory()->sets().Whole(kSmallSets + set);
    KVLOFT_RETURN_IF_ERROR(
        Overtake(rig, rig.sets().Whole(set), other, small, tier, round == 0 ? left_out : row));
  }
  return row;
}

// Times the first `count` engines as they load one set between them, split into kClients prompts.
absl::StatusOr<absl::Duration> TimeClients(const Rig& rig, const std::vector<Engine>& engines,
                                           uint32_t count, ThreadPool& threads) {
  const Prefix all = rig.sets().Whole(0);
  const uint32_t chunks = rig.sets().chunks / kClients;
  std::vector<absl::Status> statuses(count);
  rig.memory().Erase(all);
  const Stopwatch watch;
  for (uint32_t client = 0; client < count; ++client) {
    threads.Post([&, client] {
      for (uint32_t prompt = client; prompt < kClients; prompt += count) {
        statuses[client].Update(
            engines[client].TimeLookupAndLoad(all.Part(prompt * chunks, chunks)).status());
      }
    });
  }
  threads.WaitUntilIdle();
  const absl::Duration time = watch.elapsed();
  for (const absl::Status& status : statuses) KVLOFT_RETURN_IF_ERROR(status);
  KVLOFT_RETURN_IF_ERROR(rig.memory().Check(all));
  return time;
}

}  // namespace

Comparisons MeasureSaturated(const TransferOptions& options, const ChunkSets& small) {
  const ChunkSets sets = small.Within(options.prefix_bytes / 2);
  const uint32_t probes = sets.chunks / 9 * 6;
  if (probes == 0)
    return absl::UnimplementedError("there is no room for a backlog; raise --prefix");
  const uint64_t pool_bytes = sets.size_bytes();
  KVLOFT_ASSIGN_OR_RETURN(const Rig rig,
                          StartRig(options.machine, sets, pool_bytes, 4 * pool_bytes));
  KVLOFT_RETURN_IF_ERROR(StoreThrough(rig, 0, probes, pool_bytes));
  KVLOFT_RETURN_IF_ERROR(StoreThrough(rig, 1, sets.chunks, pool_bytes));
  Saturation saturation(rig, probes);
  const std::string name = "p99 of disk loads, cascade saturated";
  KVLOFT_ASSIGN_OR_RETURN(const Comparison unbroken,
                          saturation.Measure(name, absl::ZeroDuration(), options.rounds));
  KVLOFT_ASSIGN_OR_RETURN(
      const Comparison paced,
      saturation.Measure(name + ", 2 ms apart", kPauseBetweenLoads, options.rounds));
  return std::vector{unbroken, paced};
}

Comparisons MeasureBehind(const TransferOptions& options, const ChunkSets& large, ChunkSets small) {
  small = small.Within(std::max(large.size_bytes() / 16, small.chunk_bytes));
  const uint64_t pool_bytes = large.size_bytes() + 2 * small.size_bytes();
  KVLOFT_ASSIGN_OR_RETURN(const Rig rig,
                          StartRig(options.machine, large, pool_bytes, 7 * pool_bytes / 2));
  KVLOFT_ASSIGN_OR_RETURN(auto memory, PagedMemory::Create(small, options.machine.threads));
  KVLOFT_ASSIGN_OR_RETURN(const Engine other, Engine::Attach(rig.daemon().address(), memory));
  // The last of these sets stays in the pool.
  for (uint32_t set = 0; set < 3; ++set) {
    KVLOFT_RETURN_IF_ERROR(CheckNotInterrupted());
    KVLOFT_RETURN_IF_ERROR(rig.TimeStore(set).status());
    const Prefix chunks = small.Whole(kSmallSets + set);
    memory->Fill(chunks);
    KVLOFT_RETURN_IF_ERROR(other.TimeStore(chunks).status());
    KVLOFT_RETURN_IF_ERROR(rig.client().Drain());
  }
  KVLOFT_ASSIGN_OR_RETURN(Comparison pool,
                          CompareBehind(rig, other, {2}, Rig::kPool, options.rounds));
  KVLOFT_ASSIGN_OR_RETURN(Comparison disk,
                          CompareBehind(rig, other, {0, 1}, Rig::kBelowPool, options.rounds));
  pool.note = disk.note = "the p99 of loads of " + FormatSize(small.chunk_bytes);
  return std::vector{pool, disk};
}

Comparisons MeasureClients(const TransferOptions& options, const ChunkSets& large) {
  ChunkSets sets = large.Within(large.size_bytes() / 2);
  sets.chunks -= sets.chunks % kClients;
  if (sets.chunks == 0) return absl::UnimplementedError("a client needs a chunk; raise --prefix");
  KVLOFT_ASSIGN_OR_RETURN(const Rig rig, StartRig(options.machine, sets, sets.size_bytes(), 0));
  KVLOFT_RETURN_IF_ERROR(rig.TimeStore(0).status());
  std::vector<Engine> engines;
  while (engines.size() < kClients) {
    KVLOFT_ASSIGN_OR_RETURN(Engine engine,
                            Engine::Attach(rig.daemon().address(), rig.engine().memory()));
    engines.push_back(std::move(engine));
  }
  ThreadPool threads("bench-client", kClients);
  const auto time = [&](uint32_t count) { return TimeClients(rig, engines, count, threads); };
  KVLOFT_ASSIGN_OR_RETURN(const uint32_t best,
                          Fastest("choosing the clients", {1, 2, 4, 16}, 3, time));
  KVLOFT_ASSIGN_OR_RETURN(Comparison row,
                          Compare({"64 clients", "the best number", [&] { return time(kClients); },
                                   [&] { return time(best); }},
                                  sets.size_bytes(), options.rounds));
  row.at_least = 0.9;
  row.note = absl::StrCat("of 1, 2, 4 and 16 clients the fastest was ", best);
  return std::vector{row};
}

Comparisons MeasureIdle(const TransferOptions& options, const ChunkSets& small) {
  const ChunkSets sets = small.Within(options.size_bytes);
  KVLOFT_ASSIGN_OR_RETURN(
      const Rig rig, StartRig(options.machine, sets, sets.size_bytes(), 2 * sets.size_bytes()));
  KVLOFT_RETURN_IF_ERROR(rig.TimeStore(0).status());
  KVLOFT_RETURN_IF_ERROR(rig.TimeLoad(0, Rig::kPool).status());
  Comparison row{.name = "idle",
                 .unit = "cores",
                 .at_most = 0.005,
                 .note = "with a disk tier and an engine attached"};
  while (row.ours.size() < std::min(options.rounds, 5U)) {
    KVLOFT_RETURN_IF_ERROR(CheckNotInterrupted());
    const Stopwatch watch;
    const absl::Duration before = rig.daemon().CpuTime();
    absl::SleepFor(absl::Seconds(1));
    row.ours.push_back(absl::FDivDuration(rig.daemon().CpuTime() - before, watch.elapsed()));
  }
  // Check that the daemon is still alive, since a dead one would have used no CPU time either.
  KVLOFT_RETURN_IF_ERROR(rig.TimeLoad(0, Rig::kPool).status());
  return std::vector{row};
}

}  // namespace kvloft::bench
