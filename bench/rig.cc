#include "bench/rig.h"

#include <cstring>
#include <utility>

#include "bench/content.h"
#include "bench/player.h"
#include "bench/tier_counters.h"
#include "common/size.h"
#include "common/status.h"
#include "workload/stopwatch.h"

namespace kvloft::bench {
namespace {

// So that the daemon's hit tokens count chunks.
constexpr uint32_t kChunkTokens = 1;

absl::Status WaitForAll(client::Transfer transfer, uint32_t chunks) {
  KVLOFT_ASSIGN_OR_RETURN(const uint32_t moved, transfer.Wait());
  if (moved == chunks) return absl::OkStatus();
  return absl::UnknownError(
      absl::StrCat("only ", moved, " of ", chunks, " chunks moved: ", transfer.reason()));
}

absl::Status CheckOrigin(const TierCounters& before, const TierCounters& after,
                         const ChunkSets& sets) {
  const uint64_t hits = after.hit_tokens - before.hit_tokens;
  const uint64_t read_bytes = after.read_bytes - before.read_bytes;
  if (hits == sets.chunks && read_bytes >= sets.size_bytes()) return absl::OkStatus();
  return absl::UnknownError(absl::StrCat("the timing is void: of ", sets.chunks, " chunks, tier '",
                                         after.name, "' had ", hits, " and read ",
                                         FormatSize(read_bytes)));
}

}  // namespace

std::vector<Key> ChunkSets::Keys(uint32_t set) const {
  std::vector<Key> keys(chunks);
  for (uint32_t i = 0; i < chunks; ++i) keys[i] = Key::Digest(absl::StrCat(set, "/", i));
  return keys;
}

void ChunkSets::Fill(uint32_t set, Bytes bytes) const {
  for (const Key& key : Keys(set)) {
    FillContent(key, bytes.first(chunk_bytes));
    bytes.remove_prefix(chunk_bytes);
  }
}

absl::Status ChunkSets::Check(uint32_t set, ConstBytes bytes) const {
  for (const Key& key : Keys(set)) {
    if (!HasContent(key, bytes.first(chunk_bytes))) {
      return absl::DataLossError("wrong bytes arrived for key " + key.Hex());
    }
    bytes.remove_prefix(chunk_bytes);
  }
  return absl::OkStatus();
}

void Erase(Bytes bytes) { std::memset(bytes.data(), 0, bytes.size()); }

Rig::Rig(std::unique_ptr<ScratchDaemon> daemon, client::Client client, client::Cache cache,
         client::HostBuffer buffer, const ChunkSets& sets)
    : daemon_(std::move(daemon)),
      client_(std::move(client)),
      cache_(std::move(cache)),
      buffer_(std::move(buffer)),
      sets_(sets) {}

absl::StatusOr<Rig> Rig::Start(const ScratchOptions& options, const ChunkSets& sets) {
  KVLOFT_ASSIGN_OR_RETURN(auto daemon, ScratchDaemon::Start(options));
  KVLOFT_ASSIGN_OR_RETURN(client::Client client,
                          client::Client::Connect(daemon->address(), {.timeout = absl::Minutes(5),
                                                                      .engine = "kvloft-bench"}));
  KVLOFT_ASSIGN_OR_RETURN(client::Cache cache,
                          client.Open("transfer", sets.chunk_bytes, kChunkTokens));
  KVLOFT_ASSIGN_OR_RETURN(client::HostBuffer buffer, cache.CreateHostBuffer(sets.chunks));
  return Rig(std::move(daemon), std::move(client), std::move(cache), std::move(buffer), sets);
}

absl::StatusOr<std::string> Rig::Describe(size_t tier) const {
  KVLOFT_ASSIGN_OR_RETURN(const std::vector<TierCounters> tiers, ReadTierCounters(client_));
  return tiers[tier].detail;
}

absl::StatusOr<absl::Duration> Rig::TimeStore(uint32_t set) const {
  const std::vector<Key> keys = sets_.Keys(set);
  const client::Blocks slots = FirstSlots(sets_.chunks);
  sets_.Fill(set, buffer());
  const Stopwatch watch;
  KVLOFT_RETURN_IF_ERROR(WaitForAll(cache_.Store(keys, buffer_, slots), sets_.chunks));
  const absl::Duration time = watch.elapsed();
  KVLOFT_RETURN_IF_ERROR(client_.Drain());
  return time;
}

absl::StatusOr<absl::Duration> Rig::TimeLoad(uint32_t set, size_t tier) const {
  const std::vector<Key> keys = sets_.Keys(set);
  const client::Blocks slots = FirstSlots(sets_.chunks);
  KVLOFT_ASSIGN_OR_RETURN(const std::vector<TierCounters> before, ReadTierCounters(client_));
  const std::optional<uint64_t> drive_before = daemon_->BytesReadFromDrives();
  Erase(buffer());

  const Stopwatch watch;
  KVLOFT_ASSIGN_OR_RETURN(const client::Hit hit, cache_.Lookup(keys));
  if (hit.count() != sets_.chunks) {
    return absl::UnknownError(absl::StrCat("only ", hit.count(), " of ", sets_.chunks, " hit"));
  }
  KVLOFT_RETURN_IF_ERROR(WaitForAll(hit.Load(buffer_, slots), sets_.chunks));
  const absl::Duration time = watch.elapsed();

  KVLOFT_RETURN_IF_ERROR(hit.Release());
  KVLOFT_RETURN_IF_ERROR(sets_.Check(set, buffer()));
  KVLOFT_ASSIGN_OR_RETURN(const std::vector<TierCounters> after, ReadTierCounters(client_));
  KVLOFT_RETURN_IF_ERROR(CheckOrigin(before[tier], after[tier], sets_));
  if (tier == kBelowPool && after[tier].type == "disk" && drive_before &&
      daemon_->BytesReadFromDrives() < *drive_before + sets_.size_bytes()) {
    return absl::UnknownError(
        "the timing is void: the kernel saw fewer bytes come from a drive than were loaded; choose "
        "a --disk-path on a local drive");
  }
  return time;
}

}  // namespace kvloft::bench
