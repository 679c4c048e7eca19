#include "server/cache/leases.h"

#include <algorithm>

#include "common/status.h"

namespace kvloft {
namespace {

constexpr absl::Duration kDefaultLifetime = absl::Seconds(60);
constexpr absl::Duration kMaxLifetime = absl::Minutes(10);
constexpr size_t kMaxLeases = 65536;
constexpr uint64_t kMaxLeasedChunks = uint64_t{1} << 24;
constexpr size_t kRememberedRequests = 65536;

// Why the hit ends at this position, if its chunks were stored once.
Miss WhyGone(const Hierarchy& hierarchy, const Chain& chain, uint32_t position) {
  for (const ChunkId& id : chain.ids().subspan(chain.Index(position, 0), chain.space().groups())) {
    if (const std::optional<Miss> ending = hierarchy.endings.Of(id)) return *ending;
    if (hierarchy.retention.has_tenants() &&
        (hierarchy.pool.arena().Contains(id) || hierarchy.FindKeeper(id) < hierarchy.end_level())) {
      return Miss::kOverQuota;
    }
  }
  return Miss::kEvicted;
}

void CountRequest(const Namespace& space, uint32_t start, uint32_t limit) {
  RequestCounters& requests = space.requests();
  ++requests.lookups;
  if (limit == 0) ++requests.short_lookups;
  requests.engine_tokens += uint64_t{start} * space.spec().chunk_tokens;
}

// Counts the request's misses.
Use NoteFirstLookup(Hierarchy& hierarchy, const Chain& chain, uint32_t start, const Hit& hit) {
  const Traffic::Request request = hierarchy.traffic.NoteLookup(chain, start, hit);
  CountMiss(hierarchy, chain.space(), Miss::kTooSlow, hit.held_end - hit.end);
  CountMiss(hierarchy, chain.space(), Miss::kIncomplete, hit.partial_end - hit.held_end);
  hierarchy.read_costs.NoteTooSlow(chain, hit);
  // These chunks pass for evicted ones, or after a restart for new ones.
  uint64_t down = 0;
  for (size_t index = chain.Index(hit.partial_end, 0);
       index < chain.ids().size() && hierarchy.HeldByTierThatIsDown(chain.ids()[index]);
       index += chain.space().groups()) {
    ++down;
  }
  for (const Fate fate :
       {Fate::kStored, Fate::kNeverOffered, Fate::kDeclined, Fate::kFailed, Fate::kDamaged}) {
    const uint64_t absent = request.absent_by_fate[static_cast<size_t>(fate)];
    const uint64_t withheld = std::min(down, absent);
    down -= withheld;
    CountMiss(hierarchy, chain.space(), Miss::kTierDown, withheld);
    const bool gone = fate == Fate::kStored && absent > 0;
    CountMiss(hierarchy, chain.space(),
              gone ? WhyGone(hierarchy, chain, hit.partial_end) : static_cast<Miss>(fate),
              absent - withheld);
  }
  return request.use;
}

}  // namespace

Leases::Leases(Hierarchy& hierarchy, Promoter& promoter)
    : hierarchy_(hierarchy),
      promoter_(promoter),
      places_(kMaxLeases, "leases", "release unused hits"),
      chunks_(kMaxLeasedChunks, "chunks in all leases", "release unused hits") {}

absl::StatusOr<LookupResult> Leases::Lookup(const std::shared_ptr<const Namespace>& space,
                                            std::shared_ptr<Attachment> owner,
                                            const LookupParams& params) {
  KVLOFT_RETURN_IF_ERROR(CheckKeys(params.keys, params.start));
  if (params.lease_time > kMaxLifetime) {
    return InvalidArgument("a lease lasts at most ", absl::FormatDuration(kMaxLifetime));
  }
  const uint32_t start = params.start;
  const uint32_t limit = params.end();
  Chain chain(space, absl::MakeConstSpan(params.keys).first(limit),
              hierarchy_.retention.Stamp(space->tenant_tag(), space->name_tag()));
  Hit hit = FindHit(hierarchy_, chain, start, params.prefill);
  LookupResult result{.count = hit.end, .reach = hit.reach};
  const bool prefetch = params.readers == 0;
  if (!prefetch && hit.end > start) result.lease = LeaseId::Random();
  std::optional<RequestKey> request;
  if (!prefetch && owner != nullptr && !params.request_id.empty()) {
    request.emplace(owner->number(), absl::HashOf(params.request_id));
  }
  const Request earlier = request ? NoteRequest(*request, limit - start, result.lease) : Request();
  // A request whose engine held all of it has counted nothing, and may need more by now.
  const bool repeated = earlier.seen && (earlier.counted_chunks > 0 || limit == start);
  const Use use = prefetch || repeated ? hierarchy_.traffic.Recall(chain)
                                       : NoteFirstLookup(hierarchy_, chain, start, hit);
  hierarchy_.Touch(chain.ids().first(chain.Index(hit.end, 0)), use, Standing::kOnProbation);
  for (TierAdmission& admission : hierarchy_.admissions) {
    admission.NoteLookup(chain, start, hit, !prefetch && !repeated);
  }
  std::shared_ptr<ReadAhead> read_ahead = StartReadAhead(chain, hit);
  if (!hit.probes.empty()) promoter_.Prefetch(std::move(hit.probes));
  if (prefetch) return result;

  if (!earlier.seen) CountRequest(*space, start, limit);
  const uint64_t counted = earlier.counted_chunks;
  CountLookup(hierarchy_, *space, std::max<uint64_t>(limit - start, counted) - counted);
  if (!result.lease) return result;

  const absl::Duration lifetime =
      params.lease_time > absl::ZeroDuration() ? params.lease_time : kDefaultLifetime;
  auto lease = std::make_shared<Lease>(hierarchy_, std::move(chain), start, std::move(hit),
                                       params.readers, std::move(read_ahead));
  if (earlier.counted_unloaded) lease->Supersede();
  KVLOFT_RETURN_IF_ERROR(Add(*result.lease, {std::move(lease), std::move(owner), request, lifetime,
                                             hierarchy_.clock.Now() + lifetime}));
  return result;
}

std::shared_ptr<Lease> Leases::FindForLoad(LeaseId id, absl::string_view tenant) {
  MutexLock lock(mutex_);
  Entry* const entry = Find(id, tenant);
  if (entry == nullptr) return nullptr;
  entry->expiry = hierarchy_.clock.Now() + entry->lifetime;
  return entry->lease;
}

void Leases::AfterLoad(LeaseId id, bool delivered, bool settled) {
  std::shared_ptr<Lease> ended;  // Destroyed outside the lock, here and below.
  MutexLock lock(mutex_);
  const auto found = entries_.find(id);
  if (found == entries_.end()) return;
  // If the request comes back it has been preempted, and needs its tokens a second time.
  if (delivered && found->second.request) requests_.erase(*found->second.request);
  if (settled) ended = Remove(id);
}

void Leases::Release(LeaseId id, absl::string_view tenant) {
  std::shared_ptr<Lease> ended;
  MutexLock lock(mutex_);
  if (Find(id, tenant) != nullptr) ended = Remove(id);
}

void Leases::EndExpired() {
  const absl::Time now = hierarchy_.clock.Now();
  {
    MutexLock lock(mutex_);
    if (now < next_expiry_) return;
  }
  EndIf([now](const Entry& entry) { return entry.expiry <= now; });
}

void Leases::EndOrphans() {
  EndIf([](const Entry& entry) { return entry.owner != nullptr && entry.owner->ended(); });
}

void Leases::EndPurged() {
  EndIf([](const Entry& entry) { return entry.lease->purged(); });
}

void Leases::EndAll() {
  EndIf([](const Entry& /*entry*/) { return true; });
}

size_t Leases::size() const {
  MutexLock lock(mutex_);
  return entries_.size();
}

// A quarter of the pool at most, so that it does not displace its own head.
std::shared_ptr<ReadAhead> Leases::StartReadAhead(const Chain& chain, const Hit& hit) {
  std::vector<ChunkInfo> chunks;
  uint64_t size_bytes = 0;
  for (const FoundChunk& found : hit.chunks) {
    if (found.level == kPoolLevel) continue;
    const ChunkInfo chunk = chain.At(found.index);
    size_bytes += chunk.size_bytes;
    if (size_bytes > hierarchy_.pool.memory().size() / 4) break;
    chunks.push_back(chunk);
  }
  return chunks.empty() ? nullptr : promoter_.Prefetch(std::move(chunks));
}

// Ends the request's earlier lease. Returns what has been counted for it before.
Leases::Request Leases::NoteRequest(const RequestKey& key, uint64_t chunks,
                                    std::optional<LeaseId> lease) {
  std::shared_ptr<Lease> ended;
  MutexLock lock(mutex_);
  if (!requests_.contains(key)) {
    if (requests_by_age_.size() == kRememberedRequests) {
      requests_.erase(requests_by_age_.front());
      requests_by_age_.pop_front();
    }
    requests_by_age_.push_back(key);
  }
  Request& request = requests_[key];
  if (request.lease) ended = Remove(*request.lease);
  if (ended != nullptr && lease) {
    ended->Supersede();
  } else if (request.lease) {
    request.counted_unloaded = true;
  }
  return std::exchange(
      request, {true, std::max(request.counted_chunks, chunks), lease, request.counted_unloaded});
}

absl::Status Leases::Add(LeaseId id, Entry&& entry) {
  const Chain& chain = entry.lease->chain();
  const std::string& tenant = chain.space().spec().tenant;
  KVLOFT_ASSIGN_OR_RETURN(entry.place, places_.Take(tenant));
  KVLOFT_ASSIGN_OR_RETURN(entry.chunks, chunks_.Take(tenant, chain.ids().size()));
  MutexLock lock(mutex_);
  // Under the lock, so that EndOrphans cannot miss the lease.
  if (entry.owner != nullptr && entry.owner->ended()) {
    return absl::NotFoundError("the attachment has ended; attach again");
  }
  next_expiry_ = std::min(next_expiry_, entry.expiry);
  entries_.emplace(id, std::move(entry));
  return absl::OkStatus();
}

Leases::Entry* Leases::Find(LeaseId id, absl::string_view tenant) {
  const auto found = entries_.find(id);
  const bool known =
      found != entries_.end() && found->second.lease->chain().space().spec().tenant == tenant;
  return known ? &found->second : nullptr;
}

std::shared_ptr<Lease> Leases::Remove(LeaseId id) {
  auto node = entries_.extract(id);
  if (!node) return nullptr;
  return std::move(node.mapped().lease);
}

template <typename Predicate>
void Leases::EndIf(Predicate ends) {
  std::vector<std::shared_ptr<Lease>> ended;
  MutexLock lock(mutex_);
  next_expiry_ = absl::InfiniteFuture();
  for (auto next = entries_.begin(); next != entries_.end();) {
    const auto& [id, entry] = *next++;
    if (ends(entry)) {
      ended.push_back(Remove(id));
    } else {
      next_expiry_ = std::min(next_expiry_, entry.expiry);
    }
  }
}

}  // namespace kvloft
