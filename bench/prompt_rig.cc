#include "bench/prompt_rig.h"

#include <array>
#include <cstring>
#include <random>
#include <utility>

#include "bench/comparison.h"
#include "bench/content.h"
#include "bench/engine.h"
#include "bench/player.h"
#include "client/cpp/internal/connection.h"
#include "common/status.h"
#include "workload/stopwatch.h"

namespace kvloft::bench {
namespace {

constexpr absl::Duration kPromptTimeout = absl::Minutes(1);
// This prefill is so slow that every hit is worth restoring.
constexpr client::PrefillCost kSlowPrefill{.seconds_per_token = 1};

absl::StatusOr<absl::Duration> TimeRelease(client::internal::Connection& connection,
                                           absl::string_view lease) {
  KVLOFT_ASSIGN_OR_RETURN(const auto session, connection.session());
  v1::ReleaseRequest request;
  request.set_lease(std::string(lease));
  const client::internal::Deadline deadline = connection.NewDeadline();
  const Stopwatch watch;
  KVLOFT_RETURN_IF_ERROR(session->channel().Call(request, deadline).status());
  return watch.elapsed();
}

}  // namespace

std::vector<Key> PromptRig::Keys(uint64_t prompt, uint32_t count) {
  std::mt19937_64 random(prompt);
  std::vector<Key> keys(count);
  for (Key& key : keys) {
    const std::array words = {random(), random()};
    std::memcpy(key.bytes.data(), words.data(), kIdBytes);
  }
  return keys;
}

absl::StatusOr<PromptRig> PromptRig::Start(const Machine& machine, uint64_t pool_chunks,
                                           uint64_t disk_chunks, uint32_t most_keys) {
  KVLOFT_RETURN_IF_ERROR(CheckFolders(machine));
  const ScratchOptions options{.memory_path = machine.memory_path,
                               .disk_path = machine.disk_path,
                               .memory_bytes = pool_chunks * kChunkBytes,
                               .disk_bytes = disk_chunks * kChunkBytes,
                               // The admission policy's bookkeeping is part of the cost.
                               .admit_all = false,
                               .threads = machine.threads};
  KVLOFT_ASSIGN_OR_RETURN(std::unique_ptr<ScratchDaemon> daemon, ScratchDaemon::Start(options));
  const client::ConnectOptions how{.timeout = kPromptTimeout, .engine = "kvloft-bench"};
  KVLOFT_ASSIGN_OR_RETURN(Address address, ParseAddress(daemon->address()));
  KVLOFT_ASSIGN_OR_RETURN(client::Client client, client::Client::Connect(daemon->address(), how));
  KVLOFT_ASSIGN_OR_RETURN(client::Cache cache, client.Open("prompts", kChunkBytes, 1));
  KVLOFT_ASSIGN_OR_RETURN(client::HostBuffer buffer, cache.CreateHostBuffer(most_keys));
  return PromptRig(std::move(daemon),
                   std::make_shared<client::internal::Connection>(std::move(address), how),
                   std::move(client), std::move(cache), std::move(buffer));
}

PromptRig::PromptRig(std::unique_ptr<ScratchDaemon> daemon,
                     std::shared_ptr<client::internal::Connection> connection,
                     client::Client client, client::Cache cache, client::HostBuffer buffer)
    : daemon_(std::move(daemon)),
      connection_(std::move(connection)),
      client_(std::move(client)),
      cache_(std::move(cache)),
      buffer_(std::move(buffer)) {}

absl::StatusOr<absl::Duration> PromptRig::TimeStore(absl::Span<const Key> keys) const {
  for (size_t i = 0; i < keys.size(); ++i) FillContent(keys[i], buffer_[i]);
  const client::Blocks slots = FirstSlots(keys.size());
  const Stopwatch watch;
  KVLOFT_RETURN_IF_ERROR(WaitForAll(cache_.Store(keys, buffer_, slots), keys.size()));
  return watch.elapsed();
}

absl::StatusOr<PromptRig::TimedHit> PromptRig::TimeLookup(absl::Span<const Key> keys,
                                                          uint32_t held) {
  const client::LookupOptions options{.request_id = absl::StrCat("request-", ++requests_),
                                      .prefill = kSlowPrefill};
  const Stopwatch watch;
  KVLOFT_ASSIGN_OR_RETURN(client::Hit hit, cache_.Lookup(keys, options));
  const absl::Duration time = watch.elapsed();
  if (hit.count() == held) return TimedHit{std::move(hit), time};
  return absl::UnknownError(
      absl::StrCat("the timing is void: a lookup found ", hit.count(), " chunks, not ", held));
}

absl::StatusOr<absl::Duration> PromptRig::TimeLoad(const client::Hit& hit,
                                                   absl::Span<const Key> keys) const {
  const client::Blocks slots = FirstSlots(keys.size());
  const Stopwatch watch;
  KVLOFT_RETURN_IF_ERROR(WaitForAll(hit.Load(buffer_, slots), keys.size()));
  const absl::Duration time = watch.elapsed();
  for (size_t i = 0; i < keys.size(); ++i) {
    if (HasContent(keys[i], buffer_[i])) continue;
    return absl::DataLossError("wrong bytes arrived for key " + keys[i].Hex());
  }
  return time;
}

absl::StatusOr<absl::Duration> PromptRig::TimeEmptyCall() const {
  return TimeRelease(*connection_, "");
}

absl::Status PromptRig::Settle() const {
  return TimeRelease(*connection_, LeaseId{}.view()).status();
}

absl::StatusOr<absl::Duration> MedianOf(uint32_t calls,
                                        absl::FunctionRef<absl::StatusOr<absl::Duration>()> time) {
  std::vector<double> seconds(calls);
  for (double& each : seconds) {
    KVLOFT_ASSIGN_OR_RETURN(const absl::Duration taken, time());
    each = absl::ToDoubleSeconds(taken);
  }
  return absl::Seconds(SpreadOf(seconds).median);
}

}  // namespace kvloft::bench
