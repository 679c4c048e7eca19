#include "server/cache/read/lease_table.h"

#include <algorithm>

#include "common/memory_budget.h"
#include "common/status.h"

namespace kvloft {
namespace {

constexpr absl::Duration kDefaultLifetime = absl::Seconds(60);
constexpr size_t kMaxLeases = 65536;
constexpr uint64_t kMaxLeasedChunks = uint64_t{1} << 24;
constexpr size_t kRememberedRequests = 65536;

}  // namespace

LeaseTable::LeaseTable(const Clock& clock)
    : clock_(clock),
      limiter_(kMaxLeases, "leases", "release unused hits"),
      chunks_(MemoryBudget::OfProcess().ScaledBound(kMaxLeasedChunks), "chunks in all leases",
              "release unused hits") {}

LeaseTable::Earlier LeaseTable::RecordRequest(const RequestKey& key, const LookupParams& params,
                                              std::optional<LeaseId> lease) {
  MutexLock lock(mutex_);
  if (!requests_.For(key.second).contains(key)) {
    if (requests_by_age_.size() == kRememberedRequests) {
      Forget(requests_by_age_.front());
      requests_by_age_.pop_front();
    }
    requests_by_age_.push_back(key);
  }
  Request& request = requests_.For(key.second)[key];
  std::shared_ptr<Lease> ended = request.lease ? Remove(*request.lease) : nullptr;
  if (request.lease && request.lease_counts_misses) {
    if (ended != nullptr && lease && params.counts_misses) {
      ended->Supersede();
    } else {
      request.counted_unloaded = true;
    }
  }
  Request now{true, request.counted_chunks, lease, params.counts_misses, request.counted_unloaded};
  if (params.counts_misses) {
    now.counted_chunks =
        std::max<uint64_t>(request.counted_chunks.value_or(0), params.end() - params.start);
  }
  return {std::exchange(request, now), std::move(ended)};
}

absl::Status LeaseTable::Add(LeaseId id, std::shared_ptr<Lease> lease,
                             std::shared_ptr<Attachment> owner, std::optional<RequestKey> request,
                             absl::Duration lifetime) {
  if (lifetime <= absl::ZeroDuration()) lifetime = kDefaultLifetime;
  Entry entry{std::move(lease), std::move(owner), request, lifetime, clock_.Now() + lifetime};
  const Chain& chain = entry.lease->chain();
  const std::string& tenant = chain.space().spec().tenant;
  KVLOFT_ASSIGN_OR_RETURN(entry.permit, limiter_.Take(tenant));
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

std::shared_ptr<Lease> LeaseTable::FindForLoad(LeaseId id, absl::string_view tenant) {
  MutexLock lock(mutex_);
  Entry* const entry = Find(id, tenant);
  if (entry == nullptr) return nullptr;
  entry->expiry = clock_.Now() + entry->lifetime;
  return entry->lease;
}

void LeaseTable::Renew(LeaseId id) {
  MutexLock lock(mutex_);
  const auto found = entries_.find(id);
  if (found != entries_.end()) found->second.expiry = clock_.Now() + found->second.lifetime;
}

void LeaseTable::AfterLoad(LeaseId id, bool delivered, bool settled) {
  std::shared_ptr<Lease> ended;  // Destroyed outside the lock, here and below.
  MutexLock lock(mutex_);
  const auto found = entries_.find(id);
  if (found == entries_.end()) return;
  // If the request comes back it has been preempted, and needs its tokens a second time.
  if (delivered && found->second.request) Forget(*found->second.request);
  if (settled) ended = Remove(id);
}

void LeaseTable::Release(LeaseId id, absl::string_view tenant) {
  std::shared_ptr<Lease> ended;
  MutexLock lock(mutex_);
  if (Find(id, tenant) != nullptr) ended = Remove(id);
}

void LeaseTable::EndExpired() {
  const absl::Time now = clock_.Now();
  {
    MutexLock lock(mutex_);
    if (now < next_expiry_) return;
  }
  EndIf([now](const Entry& entry) { return entry.expiry <= now; });
}

void LeaseTable::EndOrphans() {
  EndIf([](const Entry& entry) { return entry.owner != nullptr && entry.owner->ended(); });
}

void LeaseTable::EndPurged() {
  EndIf([](const Entry& entry) { return entry.lease->purged(); });
}

void LeaseTable::EndAll() {
  EndIf([](const Entry& /*entry*/) { return true; });
}

size_t LeaseTable::size() const {
  MutexLock lock(mutex_);
  return entries_.size();
}

void LeaseTable::Forget(const RequestKey& key) { requests_.For(key.second).erase(key); }

LeaseTable::Entry* LeaseTable::Find(LeaseId id, absl::string_view tenant) {
  const auto found = entries_.find(id);
  const bool known =
      found != entries_.end() && found->second.lease->chain().space().spec().tenant == tenant;
  return known ? &found->second : nullptr;
}

std::shared_ptr<Lease> LeaseTable::Remove(LeaseId id) {
  auto node = entries_.extract(id);
  if (!node) return nullptr;
  return std::move(node.mapped().lease);
}

template <typename Predicate>
void LeaseTable::EndIf(Predicate ends) {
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
