#include "bench/restart.h"

#include <algorithm>

#include "bench/comparison.h"
#include "bench/content.h"
#include "bench/player.h"
#include "bench/rig.h"
#include "bench/tier_counters.h"
#include "common/size.h"
#include "common/status.h"
#include "workload/progress.h"
#include "workload/stopwatch.h"

namespace kvloft::bench {
namespace {

// The time of a restart depends on the number of chunks and not on their size, so we use the
// smallest.
constexpr uint64_t kChunkBytes = 4 * kKiB;
constexpr uint32_t kChunksPerPrompt = 500;
constexpr uint32_t kPromptsPerDrain = 20;

absl::StatusOr<client::Client> Connect(const ScratchDaemon& daemon) {
  return client::Client::Connect(daemon.address(),
                                 {.timeout = absl::Minutes(5), .engine = "kvloft-bench"});
}

absl::StatusOr<client::Cache> Open(const client::Client& client) {
  return client.Open("restart", kChunkBytes, 1);
}

absl::Status Fill(const ScratchDaemon& daemon, uint32_t chunks) {
  KVLOFT_ASSIGN_OR_RETURN(const client::Client client, Connect(daemon));
  KVLOFT_ASSIGN_OR_RETURN(const client::Cache cache, Open(client));
  KVLOFT_ASSIGN_OR_RETURN(const client::HostBuffer buffer,
                          cache.CreateHostBuffer(kChunksPerPrompt));
  ProgressBar progress("storing chunks", chunks);
  for (uint32_t prompt = 0, stored = 0; stored < chunks; ++prompt) {
    KVLOFT_RETURN_IF_ERROR(CheckNotInterrupted());
    const ChunkSets sets{kChunkBytes, std::min(kChunksPerPrompt, chunks - stored)};
    sets.Fill(prompt, {buffer[0].data(), sets.size_bytes()});
    KVLOFT_RETURN_IF_ERROR(
        cache.Store(sets.Keys(prompt), buffer, FirstSlots(sets.chunks)).Wait().status());
    if (prompt % kPromptsPerDrain == 0) KVLOFT_RETURN_IF_ERROR(client.Drain());
    progress.Show(stored += sets.chunks);
  }
  return client.Drain();
}

// The timing is valid only if the daemon recovered every chunk and served from the intended tier.
// Otherwise it would have had less to do.
absl::Status CheckTiers(const client::Client& client, uint32_t chunks, size_t first_full_tier) {
  KVLOFT_ASSIGN_OR_RETURN(const std::vector<TierCounters> tiers, ReadTierCounters(client));
  for (size_t i = first_full_tier; i < tiers.size(); ++i) {
    if (tiers[i].chunks == chunks && (tiers[i].hit_tokens > 0) == (i == first_full_tier)) continue;
    return absl::UnknownError(absl::StrCat("the timing is void: tier '", tiers[i].name, "' holds ",
                                           tiers[i].chunks, " of ", chunks, " chunks, and had ",
                                           tiers[i].hit_tokens, " hits"));
  }
  return absl::OkStatus();
}

absl::StatusOr<double> TimeRestart(ScratchDaemon& daemon, uint32_t chunks, size_t tier) {
  const std::vector<Key> keys = ChunkSets{kChunkBytes, 1}.Keys(0);
  KVLOFT_RETURN_IF_ERROR(CheckNotInterrupted());
  daemon.Kill();
  if (tier == Rig::kBelowPool) KVLOFT_RETURN_IF_ERROR(daemon.LoseMemory());

  const Stopwatch watch;
  KVLOFT_RETURN_IF_ERROR(daemon.Run());
  KVLOFT_ASSIGN_OR_RETURN(const client::Client client, Connect(daemon));
  KVLOFT_ASSIGN_OR_RETURN(const client::Cache cache, Open(client));
  KVLOFT_ASSIGN_OR_RETURN(const std::vector<std::string> found, cache.Get(keys));
  const double seconds = absl::ToDoubleSeconds(watch.elapsed());

  if (found.empty()) return absl::UnknownError("the first lookup after the restart missed");
  if (!HasContent(keys[0],
                  {reinterpret_cast<const std::byte*>(found[0].data()), found[0].size()})) {
    return absl::DataLossError("wrong bytes arrived after the restart");
  }
  KVLOFT_RETURN_IF_ERROR(CheckTiers(client, chunks, tier));
  return seconds;
}

}  // namespace

absl::StatusOr<RestartResult> MeasureRestarts(const RestartOptions& options) {
  CatchInterrupts();
  const uint64_t size_bytes = options.chunks * kChunkBytes;
  KVLOFT_ASSIGN_OR_RETURN(const std::unique_ptr<ScratchDaemon> daemon,
                          ScratchDaemon::Start({.memory_path = options.memory_path,
                                                .disk_path = options.disk_path,
                                                .memory_bytes = size_bytes,
                                                .disk_bytes = size_bytes,
                                                .threads = options.threads}));
  KVLOFT_RETURN_IF_ERROR(Fill(*daemon, options.chunks));
  RestartResult result{.chunks = options.chunks};
  for (const size_t tier : {Rig::kPool, Rig::kBelowPool}) {
    std::vector<double>& series = tier == Rig::kPool ? result.after_kill : result.after_reboot;
    for (uint32_t round = 0; round < options.rounds; ++round) {
      KVLOFT_ASSIGN_OR_RETURN(series.emplace_back(), TimeRestart(*daemon, options.chunks, tier));
    }
  }
  return result;
}

}  // namespace kvloft::bench
