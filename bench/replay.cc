#include "bench/replay.h"

#include <algorithm>
#include <iostream>
#include <optional>
#include <thread>

#include "absl/functional/function_ref.h"
#include "absl/hash/hash.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "bench/engine_cache.h"
#include "common/address.h"
#include "common/status.h"
#include "workload/progress.h"

namespace kvloft::bench {
namespace {

// This is the total for all players, but each gets at least one chunk.
constexpr uint64_t kWindowBytes = 256 * kMiB;

// Hands out the requests in order and adds up their outcomes. Any thread may call it.
class Run {
 public:
  Run(absl::Span<const TraceRequest> trace, const ReplayOptions& options,
      const client::Cache& cache, TierLedger& ledger)
      : trace_(trace),
        options_(options),
        cache_(cache),
        ledger_(ledger),
        engine_(options.engine_chunks),
        progress_("replay", trace.size()) {}

  // Plays requests until the trace ends or any player fails.
  void PlayWith(const Player& player) {
    while (const TraceRequest* request = Next()) {
      Played played;
      bool interrupted = false;
      const absl::Status status = Play(player, KeysOf(*request), played, interrupted);
      Record(*request, status, played, interrupted);
    }
  }

  // The engine saves its cache before it stops, as the connector does.
  void StopEngine(const Player& player) {
    MutexLock engine_lock(engine_mutex_);
    {
      MutexLock lock(mutex_);
      if (!failure_.ok()) return;
    }
    bool interrupted = false;
    const absl::Status status = engine_.OfferAll(BackendOf(player, interrupted));
    MutexLock lock(mutex_);
    failure_.Update(status);
  }

  absl::StatusOr<ReplayResult> Finish() {
    MutexLock lock(mutex_);
    progress_.Erase();
    if (failure_.ok()) return result_;
    return WithContext(
        absl::StrFormat("stopped after %d of %d requests and %d wrong chunks", result_.requests,
                        trace_.size(), result_.played.wrong_chunks),
        failure_);
  }

 private:
  const TraceRequest* Next() {
    MutexLock lock(mutex_);
    return failure_.ok() && next_ < trace_.size() ? &trace_[next_++] : nullptr;
  }

  absl::Status Play(const Player& player, const std::vector<Key>& keys, Played& played,
                    bool& interrupted) {
    if (keys.empty()) return absl::OkStatus();
    if (options_.engine_chunks > 0) return PlayBehindEngine(player, keys, played, interrupted);
    KVLOFT_RETURN_IF_ERROR(RetryWhileDown([&] { return player.Load(keys, played); }, interrupted));
    ledger_.RecordLoad(played.hit_chunks, played.load_time);
    if (options_.read_only) return absl::OkStatus();
    return RetryWhileDown([&] { return player.Store(keys, played); }, interrupted);
  }

  absl::Status PlayBehindEngine(const Player& player, const std::vector<Key>& keys, Played& played,
                                bool& interrupted) {
    uint32_t used = 0;
    {
      MutexLock lock(engine_mutex_);
      played.engine_chunks = used = engine_.Begin(keys);
    }
    const auto make_room = [&] {
      MutexLock lock(engine_mutex_);
      return engine_.Allocate(keys, used, BackendOf(player, interrupted));
    };
    KVLOFT_RETURN_IF_ERROR(
        RetryWhileDown([&] { return player.LoadShared(keys, played, make_room); }, interrupted));
    ledger_.RecordLoad(played.hit_chunks, played.load_time);
    std::vector<std::string> origins;
    const auto store = [&]() -> absl::Status {
      KVLOFT_RETURN_IF_ERROR(ReportEngine({}).status());
      // A prompt that the engine cannot hold is stored as by an engine without a cache.
      if (used < keys.size()) return player.Store(keys, played);
      KVLOFT_ASSIGN_OR_RETURN(origins, player.StoreHeld(keys, engine_id_, played));
      return absl::OkStatus();
    };
    if (!options_.read_only) KVLOFT_RETURN_IF_ERROR(RetryWhileDown(store, interrupted));
    MutexLock lock(engine_mutex_);
    engine_.End(keys, used, std::move(origins));
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<float>> ReportEngine(absl::Span<const Key> keys) const {
    return cache_.ReportEngineCache(engine_id_, options_.engine_chunks * options_.chunk_bytes,
                                    keys);
  }

  EngineCache::Backend BackendOf(const Player& player, bool& interrupted) {
    const auto rank = [this, &interrupted](absl::Span<const Key> keys) {
      absl::StatusOr<std::vector<float>> worth;
      RetryWhileDown([&] { return (worth = ReportEngine(keys)).status(); }, interrupted)
          .IgnoreError();  // It is that of `worth`.
      return worth;
    };
    const auto offer = [this, &player, &interrupted](absl::Span<const Key> chain,
                                                     const std::vector<std::string>& origins) {
      absl::Status status =
          RetryWhileDown([&] { return player.Offer(chain, origins); }, interrupted);
      MutexLock lock(mutex_);
      result_.offered_chunks += origins.size();
      return status;
    };
    return {rank, offer};
  }

  // Retries `step` while the daemon is unavailable, up to the timeout.
  absl::Status RetryWhileDown(absl::FunctionRef<absl::Status()> step, bool& interrupted) {
    for (std::optional<Stopwatch> outage;; absl::SleepFor(absl::Milliseconds(20))) {
      absl::Status status = step();
      if (!absl::IsUnavailable(status) && !absl::IsDeadlineExceeded(status)) return status;
      if (outage && outage->elapsed() > options_.timeout) return status;
      if (outage) continue;
      outage.emplace();
      interrupted = true;
      MutexLock lock(mutex_);
      if (std::exchange(daemon_away_, true)) continue;
      progress_.Erase();
      std::cerr << "kvloft-bench: lost the daemon; waiting up to " << options_.timeout
                << " for it to come back\n";
    }
  }

  void Record(const TraceRequest& request, const absl::Status& status, const Played& played,
              bool interrupted) {
    MutexLock lock(mutex_);
    Played& sum = result_.played;
    sum.wrong_chunks += played.wrong_chunks;
    failure_.Update(status);
    if (!status.ok()) return;
    if (interrupted) daemon_away_ = false;
    ++result_.requests;
    result_.input_tokens += request.input_tokens;
    result_.interrupted_requests += interrupted;
    sum.engine_chunks += played.engine_chunks;
    sum.hit_chunks += played.hit_chunks;
    sum.stored_chunks += played.stored_chunks;
    sum.dropped_chunks += played.dropped_chunks;
    if (played.hit_chunks > 0) sum.load_time += played.load_time;
    sum.store_time += played.store_time;
    progress_.Show(
        result_.requests,
        absl::StrFormat("%.1f%% hits", 100 * result_.HitRate(sum.engine_chunks + sum.hit_chunks)));
  }

  const absl::Span<const TraceRequest> trace_;
  const ReplayOptions& options_;
  const client::Cache& cache_;
  TierLedger& ledger_;
  // All players are requests of one engine.
  const uint64_t engine_id_ = absl::HashOf(Key::Random()) | 1;
  Mutex engine_mutex_{LockRank::kBench};
  EngineCache engine_ ABSL_GUARDED_BY(engine_mutex_);
  Mutex mutex_;
  size_t next_ ABSL_GUARDED_BY(mutex_) = 0;
  bool daemon_away_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  ReplayResult result_ ABSL_GUARDED_BY(mutex_);
  ProgressBar progress_ ABSL_GUARDED_BY(mutex_);
};

absl::StatusOr<std::vector<Player>> CreatePlayers(const client::Cache& cache,
                                                  absl::Span<const TraceRequest> trace,
                                                  const ReplayOptions& options) {
  KVLOFT_ASSIGN_OR_RETURN(const Address address, ParseAddress(options.address));
  if (options.engine_chunks > 0 && !address.is_unix()) {
    return InvalidArgument("--engine-chunks needs shared memory; give a unix:// address");
  }
  uint64_t longest = 1;
  for (const TraceRequest& request : trace) longest = std::max(longest, request.chunk_ids.size());
  const PlayerOptions each{
      .chunk_bytes = options.chunk_bytes,
      .window_chunks = static_cast<uint32_t>(std::clamp<uint64_t>(
          kWindowBytes / options.concurrency / options.chunk_bytes, 1, longest)),
      .shared_memory = address.is_unix(),
      .blocks_free_timeout = options.timeout};
  std::vector<Player> players;
  while (players.size() < std::min<size_t>(options.concurrency, trace.size())) {
    KVLOFT_ASSIGN_OR_RETURN(Player player, Player::Create(cache, each));
    players.push_back(std::move(player));
  }
  return players;
}

}  // namespace

absl::StatusOr<ReplayResult> Replay(absl::Span<const TraceRequest> trace,
                                    const ReplayOptions& options) {
  KVLOFT_ASSIGN_OR_RETURN(const client::Client client,
                          client::Client::Connect(options.address, {.timeout = options.timeout,
                                                                    .engine = "kvloft-bench"}));
  KVLOFT_ASSIGN_OR_RETURN(const client::Cache cache,
                          client.Open(options.name, options.chunk_bytes, kTraceChunkTokens));
  KVLOFT_ASSIGN_OR_RETURN(const std::vector<Player> players, CreatePlayers(cache, trace, options));
  KVLOFT_ASSIGN_OR_RETURN(std::vector<TierCounters> at_start, ReadTierCounters(client));

  TierLedger ledger(client, std::move(at_start));
  Run run(trace, options, cache, ledger);
  const Stopwatch whole;
  std::vector<std::jthread> threads;
  threads.reserve(players.size());
  for (const Player& player : players) threads.emplace_back([&] { run.PlayWith(player); });
  threads.clear();
  if (!players.empty()) run.StopEngine(players.front());

  KVLOFT_ASSIGN_OR_RETURN(ReplayResult result, run.Finish());
  result.time = whole.elapsed();
  result.chunk_bytes = options.chunk_bytes;
  result.tiers = ledger.Shares();
  return result;
}

}  // namespace kvloft::bench
