#include "server/cache/read/lookup_path.h"

#include <algorithm>
#include <optional>
#include <thread>
#include <utility>

#include "common/status.h"
#include "server/cache/read/prefix_match.h"

namespace kvloft {
namespace {

absl::Status CheckLookup(const LookupParams& params, uint32_t chunk_tokens) {
  KVLOFT_RETURN_IF_ERROR(CheckKeys(params.keys, params.start));
  if (params.last_chunk_tokens > (params.counts_misses ? 0 : chunk_tokens)) {
    return InvalidArgument("last_chunk_tokens must be at most the chunk's ", chunk_tokens,
                           " tokens, and needs a lookup that counts no misses");
  }
  if (params.lease_time <= LeaseTable::kMaxLifetime) return absl::OkStatus();
  return InvalidArgument("a lease lasts at most ", absl::FormatDuration(LeaseTable::kMaxLifetime));
}

void CountRequest(const Namespace& space, uint32_t start, uint32_t limit) {
  RequestCounters& requests = space.requests();
  ++requests.lookups;
  if (limit == 0) ++requests.short_lookups;
  requests.engine_tokens += uint64_t{start} * space.spec().chunk_tokens;
}

}  // namespace

void LookupPath::Start(std::shared_ptr<const Namespace> space, std::shared_ptr<Attachment> owner,
                       LookupParams params, Peers peers, LookupDone done) {
  if (const absl::Status status = CheckLookup(params, space->spec().chunk_tokens); !status.ok()) {
    if (owner != nullptr) owner->RecordError(status);
    return done(status);
  }
  if (owner != nullptr && params.prefill) owner->RecordPrefill(*params.prefill);
  Lookup lookup{clock_.Now(), std::move(owner), std::move(params)};
  const Origin stamp = retention_.NewOrigin(space->tenant_tag(), space->name_tag());
  absl::StatusOr<std::shared_ptr<const Chain>> new_chain = NewChain(
      std::move(space), absl::MakeConstSpan(lookup.params.keys).first(lookup.params.end()), stamp);
  if (!new_chain.ok()) {
    if (lookup.owner != nullptr) lookup.owner->RecordError(new_chain.status());
    return done(new_chain.status());
  }
  const auto chain = lookup.chain = *std::move(new_chain);
  if (peers == Peers::kLeaveOut || tiers_.FirstLevelWithoutIndex() == tiers_.end_level()) {
    return Answer(std::move(lookup), {}, std::move(done));
  }
  std::vector<FoundChunk> head = FindHeadBeforePeers(tiers_, *chain, lookup.params.start);
  const size_t head_end = chain->Index(lookup.params.start, 0) + head.size();
  peers_.AskPeers(
      *chain, head_end,
      [this, lookup = std::move(lookup), head = std::move(head), done = std::move(done)]() mutable {
        Answer(std::move(lookup), std::move(head), std::move(done));
      });
}

void LookupPath::FlushPendingAccesses(absl::string_view tenant) {
  if (pending_count_ == 0) return;
  const NameTag tag = TagOf(tenant);
  PendingAccesses* pending = nullptr;
  {
    MutexLock lock(mutex_);
    if (const auto found = pending_.find(tag); found != pending_.end()) pending = &found->second;
  }
  if (pending != nullptr) Flush(*pending);
}

void LookupPath::FlushAllPendingAccesses() {
  if (pending_count_ == 0) return;
  std::vector<PendingAccesses*> all;
  {
    MutexLock lock(mutex_);
    all.reserve(pending_.size());
    for (auto& [tenant, pending] : pending_) all.push_back(&pending);
  }
  for (PendingAccesses* const pending : all) Flush(*pending);
}

void LookupPath::Flush(PendingAccesses& pending) {
  if (pending.count == 0) return;
  MutexLock flushing(pending.flush_mutex);
  std::vector<Lookup> lookups;
  {
    MutexLock lock(mutex_);
    lookups.swap(pending.lookups);
  }
  for (Lookup& lookup : lookups) {
    RecordAccess(lookup);
    if (lookup.lease != nullptr) lookup.lease->MarkAccessRecorded();
    lookup = {};
    --pending.count;
    --pending_count_;
  }
}

void LookupPath::Answer(Lookup lookup, std::vector<FoundChunk> head, LookupDone done) {
  lookup.hit =
      std::make_shared<Hit>(FindHit(tiers_, feedback_.read_costs, *lookup.chain,
                                    lookup.params.start, lookup.params.prefill, std::move(head)));
  absl::StatusOr<LookupResult> result = TakeLease(lookup);
  if (!result.ok() && lookup.owner != nullptr) lookup.owner->RecordError(result.status());
  latency_.Record(clock_.Now() - lookup.began);
  PendingAccesses* pending = nullptr;
  {
    MutexLock lock(mutex_);
    pending = &pending_[lookup.chain->space().tenant_tag()];
    pending->lookups.push_back(std::move(lookup));
    ++pending->count;
    ++pending_count_;
  }
  done(std::move(result));
  std::this_thread::yield();  // The kernel may have woken the client on this core.
  Flush(*pending);
}

absl::StatusOr<LookupResult> LookupPath::TakeLease(Lookup& lookup) {
  const LookupParams& params = lookup.params;
  LookupResult result{.count = lookup.hit->end,
                      .reach = lookup.hit->reach,
                      .sources = SourcesOf(tiers_, *lookup.chain, params.start, *lookup.hit)};
  if (params.readers == 0) return result;
  if (result.count > params.start) result.lease = LeaseId::Random();
  std::optional<LeaseTable::RequestKey> request;
  if (lookup.owner != nullptr && !params.request_id.empty()) {
    request.emplace(lookup.owner->number(), absl::HashOf(params.request_id));
    lookup.earlier = leases_.RecordRequest(*request, params, result.lease);
  }
  if (!result.lease) return result;
  lookup.lease = std::make_shared<Lease>(retention_, feedback_.read_costs, feedback_.accounting,
                                         lookup.chain, lookup.hit, params);
  if (params.counts_misses && lookup.earlier.request.counted_unloaded) lookup.lease->Supersede();
  KVLOFT_RETURN_IF_ERROR(
      leases_.Add(*result.lease, lookup.lease, lookup.owner, request, params.lease_time));
  return result;
}

void LookupPath::RecordAccess(Lookup& lookup) {
  lookup.earlier.lease = nullptr;
  const LeaseTable::Request& earlier = lookup.earlier.request;
  const Chain& chain = *lookup.chain;
  const Hit& hit = *lookup.hit;
  const uint32_t start = lookup.params.start;
  const uint32_t limit = chain.positions();
  const bool prefetch = lookup.params.readers == 0;
  const bool counts = !prefetch && lookup.params.counts_misses;
  const uint64_t counted = earlier.counted_chunks.value_or(0);
  // A request whose engine held all of it has counted nothing, and may need more by now.
  const bool repeated = earlier.seen && (counted > 0 || limit == start || !counts);
  const bool first = !prefetch && !repeated;
  if (const std::optional<Access> use =
          first ? RecordFirstLookup(lookup) : RecordLaterLookup(lookup)) {
    tiers_.Touch(chain.ids().first(chain.Index(hit.end, 0)), *use, Segment::kProbation);
  }
  for (TierAdmission& admission : feedback_.admissions) {
    admission.RecordLookup(chain, start, hit, first);
  }
  if (hit.below_pool) StartReadAhead(lookup);
  if (!hit.probes.empty()) promoter_.Prefetch(hit.probes);
  if (!counts) return;
  if (!earlier.counted_chunks) CountRequest(chain.space(), start, limit);
  const uint64_t chunks = std::max<uint64_t>(limit - start, counted) - counted;
  feedback_.accounting.CountLookup(chain.space(), chunks * chain.space().spec().chunk_tokens);
}

// Only a request's first lookup teaches the predictors and counts its misses.
Access LookupPath::RecordFirstLookup(const Lookup& lookup) {
  const Chain& chain = *lookup.chain;
  const Hit& hit = *lookup.hit;
  const AccessTracker::Request request =
      feedback_.accesses.RecordLookup(chain, lookup.params.start, hit, lookup.params.session);
  if (lookup.params.counts_misses) feedback_.accounting.CountMisses(chain, hit, request.fates);
  feedback_.read_costs.RecordTooSlow(chain, hit);
  feedback_.engine_caches.RecordLookup(
      chain.space(), std::max(hit.end - std::min(hit.end, request.on_engine), lookup.params.start),
      request.on_engine);
  return request.use;
}

std::optional<Access> LookupPath::RecordLaterLookup(const Lookup& lookup) {
  if (lookup.params.ending == Ending::kUnknown) return feedback_.accesses.Recall(*lookup.chain);
  return feedback_.accesses.RecordEnding(*lookup.chain, lookup.params.ending);
}

// Reads ahead a quarter of the pool at most, so that the read-ahead does not evict its own head.
void LookupPath::StartReadAhead(const Lookup& lookup) {
  std::vector<ChunkInfo> chunks;
  uint64_t size_bytes = 0;
  for (const FoundChunk& found : lookup.hit->chunks) {
    if (found.level == kPoolLevel) continue;
    const ChunkInfo chunk = lookup.chain->At(found.index);
    size_bytes += chunk.size_bytes;
    // Up to a quarter of the pool is read ahead, or one large chunk.
    if (size_bytes > tiers_.pool().memory().size() / (chunks.empty() ? 2 : 4)) break;
    chunks.push_back(chunk);
  }
  if (chunks.empty()) return;
  std::shared_ptr<ReadAhead> read_ahead = promoter_.Prefetch(std::move(chunks));
  if (lookup.lease != nullptr) lookup.lease->Own(std::move(read_ahead));
}

}  // namespace kvloft
