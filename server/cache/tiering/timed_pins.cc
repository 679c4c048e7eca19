#include "server/cache/tiering/timed_pins.h"

#include <algorithm>
#include <utility>

namespace kvloft {
namespace {

// One tenant may pin an eighth of a tier, and this many chunks. All tenants together get less than
// twice as much (see FairLimiter).
constexpr uint64_t kTierPerShare = 8;
constexpr uint64_t kMaxPinRequests = uint64_t{1} << 16;
constexpr double kLeastShare = 1e-6;
constexpr size_t kRenewalsPerTick = 1024;

}  // namespace

TimedPins::PinBudget::PinBudget(const TierState& tier)
    : pins_whole_packs(tier.traits.pins_whole_packs), limiter(limit_bytes, "kept bytes", "wait") {}

TimedPins::TimedPins(const TierStack& tiers, const Retention& retention, const Clock& clock)
    : tiers_(tiers),
      retention_(retention),
      clock_(clock),
      limiter_(kMaxPinRequests, "kept chunks", "wait") {
  for (Level level = kPoolLevel; level < tiers.end_level(); ++level) {
    budgets_.emplace_back(tiers.StateAt(level));
  }
}

void TimedPins::Add(const Chain& chain, const EngineBlocks& blocks, absl::Duration time) {
  if (time <= absl::ZeroDuration() || !Live(chain.stamp())) return;
  const absl::Time until = clock_.Now() + std::min(time, kLongestPin);
  MutexLock lock(mutex_);
  any_ = true;
  for (size_t index = 0; index < chain.ids().size(); ++index) {
    const ChunkInfo chunk = chain.At(index);
    if (!blocks.Has(chunk.position, chain.GroupAt(index)) && !IsCached(chunk.id)) continue;
    PinRequest* const request = RequestFor(chunk, chain.space().spec().tenant);
    if (request == nullptr) return;
    request->until = Live(request->stamp) ? std::max(request->until, until) : until;
    request->stamp = chain.stamp();
    for (Level level = 0; level < budgets_.size(); ++level) Take(level, chunk.id, *request);
  }
}

void TimedPins::AddNamed(const Chain& chain) {
  const NamespaceSpec& spec = chain.space().spec();
  MutexLock lock(mutex_);
  any_ = true;
  for (size_t index = 0; index < chain.ids().size(); ++index) {
    const ChunkInfo chunk = chain.At(index);
    // An engine stores few chunks of such a group, and the others would use up the tenant's
    // requests. It may store the window that ends one chunk before the prompt does.
    const uint64_t window = spec.groups[chain.GroupAt(index)].window_chunks;
    const bool expected = window == 0 || chunk.position + window + 1 >= chain.positions();
    if (!expected && !IsCached(chunk.id)) continue;
    PinRequest* const request = RequestFor(chunk, spec.tenant);
    if (request == nullptr) return;
    request->named = true;
    for (Level level = 0; level < budgets_.size(); ++level) Take(level, chunk.id, *request);
  }
}

bool TimedPins::RemoveNamed(const ChunkId& id) {
  MutexLock lock(mutex_);
  const auto found = requests_.find(id);
  if (found == requests_.end()) return false;
  PinRequest& request = found->second;
  request.named = false;
  if (InForce(request)) return true;
  // Tick erases the request when its turn comes.
  for (Level level = 0; level < budgets_.size(); ++level) Release(level, request);
  return false;
}

void TimedPins::Arrived(Level level, const ChunkId& id) {
  if (!any_) return;
  MutexLock lock(mutex_);
  const auto found = requests_.find(id);
  if (found != requests_.end() && InForce(found->second)) Take(level, id, found->second);
}

bool TimedPins::WouldPin(Level level, const ChunkId& id, uint64_t size_bytes) const {
  if (!any_) return false;
  MutexLock lock(mutex_);
  const auto found = requests_.find(id);
  if (found == requests_.end() || !InForce(found->second)) return false;
  const PinRequest& request = found->second;
  const PinBudget& budget = budgets_[level];
  return budget.limiter.HeldBy(request.tenant) + Charge(level, request, size_bytes) <=
         budget.limit_bytes;
}

void TimedPins::SetCapacity(Level level, uint64_t capacity_bytes) {
  MutexLock lock(mutex_);
  PinBudget& budget = budgets_[level];
  budget.limit_bytes = capacity_bytes / kTierPerShare;
  budget.limiter.SetLimit(budget.limit_bytes);
}

void TimedPins::Tick() {
  if (!any_) return;
  const absl::Time now = clock_.Now();
  MutexLock lock(mutex_);
  for (size_t left = std::min(renewals_.size(), kRenewalsPerTick); left > 0; --left) {
    const auto found = requests_.find(renewals_.front());
    renewals_.pop_front();
    auto& [id, request] = *found;
    if (now < request.until && !Live(request.stamp)) request.until = now;
    const bool in_force = InForce(request);
    for (Level level = 0; level < budgets_.size(); ++level) {
      if (!in_force) Release(level, request);
      if (request.copies[level].budget != nullptr) Take(level, id, request);
    }
    if (in_force) {
      renewals_.push_back(id);
    } else {
      requests_.erase(found);
    }
  }
  any_ = !requests_.empty();
}

uint64_t TimedPins::PinnedBytes(Level level) const {
  MutexLock lock(mutex_);
  return budgets_[level].pinned_bytes;
}

// A tenant with a quota may pin an eighth of its quota, so its bytes weigh more in proportion.
uint64_t TimedPins::Charge(Level level, const PinRequest& request, uint64_t size_bytes) const {
  const double share = std::max(retention_.ShareOf(level, TagOf(request.tenant)), kLeastShare);
  return static_cast<uint64_t>(static_cast<double>(size_bytes) / share);
}

bool TimedPins::Live(const Origin& stamp) const {
  return retention_.Judge(stamp) == Liveness::kLive;
}

bool TimedPins::InForce(const PinRequest& request) const {
  return request.named || clock_.Now() < request.until;
}

bool TimedPins::IsCached(const ChunkId& id) const {
  if (tiers_.pool().arena().Contains(id)) return true;
  for (Level level = 1; level < tiers_.end_level(); ++level) {
    if (tiers_.tier(level).Contains(id)) return true;
  }
  return false;
}

// Finds or adds the chunk's request. Null if the tenant has as many requests as it may.
TimedPins::PinRequest* TimedPins::RequestFor(const ChunkInfo& chunk, const std::string& tenant) {
  if (const auto found = requests_.find(chunk.id); found != requests_.end()) return &found->second;
  absl::StatusOr<FairLimiter::Permit> permit = limiter_.Take(tenant);
  if (!permit.ok()) return nullptr;
  renewals_.push_back(chunk.id);
  return &(requests_[chunk.id] = {.until = absl::InfinitePast(),
                                  .stamp = {},
                                  .size_bytes = chunk.size_bytes,
                                  .tenant = tenant,
                                  .permit = *std::move(permit),
                                  .copies = std::vector<PinnedCopy>(budgets_.size())});
}

// Pins the copy that the tier has now, if it has one and the tenant's budget allows.
void TimedPins::Take(Level level, const ChunkId& id, PinRequest& request) {
  PinnedCopy& copy = request.copies[level];
  Pin pin = level == kPoolLevel ? tiers_.pool().arena().TryPin(id) : Pin();
  std::unique_ptr<TierPin> tier_pin = level == kPoolLevel ? nullptr : tiers_.tier(level).TryPin(id);
  if (!pin && tier_pin == nullptr) return Release(level, request);
  if (copy.budget == nullptr) {
    PinBudget& budget = budgets_[level];
    if (budget.pins_whole_packs && tiers_.tier(level).State().pinned_bytes > 2 * budget.limit_bytes)
      return;
    auto permit = budget.limiter.Take(request.tenant, Charge(level, request, request.size_bytes));
    if (!permit.ok()) return;
    copy.budget = *std::move(permit);
    budget.pinned_bytes += request.size_bytes;
  }
  copy.pin = std::move(pin);
  copy.tier_pin = std::move(tier_pin);
}

void TimedPins::Release(Level level, PinRequest& request) {
  if (request.copies[level].budget != nullptr) budgets_[level].pinned_bytes -= request.size_bytes;
  request.copies[level] = {};
}

}  // namespace kvloft
