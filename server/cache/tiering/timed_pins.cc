#include "server/cache/tiering/timed_pins.h"

#include <algorithm>
#include <utility>

#include "server/cache/model/engine_blocks.h"
#include "server/cache/retention/retention.h"

namespace kvloft {
namespace {

constexpr absl::Duration kLongestKeep = absl::Hours(1);
// These two are for one tenant. All together get less than twice as much.
constexpr uint64_t kTierPerShare = 8;
constexpr uint64_t kMaxWishes = uint64_t{1} << 16;
constexpr double kLeastShare = 1e-6;
constexpr size_t kRenewalsPerTick = 1024;

}  // namespace

TimedPins::Room::Room(const TierState& tier)
    : holds_packs(tier.reach == TierScope::kShared), shares(limit_bytes, "kept bytes", "wait") {}

TimedPins::TimedPins(Pool& pool, const std::vector<Tier*>& tiers, const Retention& retention,
                     const Clock& clock)
    : pool_(pool),
      tiers_(tiers),
      retention_(retention),
      clock_(clock),
      places_(kMaxWishes, "kept chunks", "wait") {
  rooms_.emplace_back(pool.State());
  for (const Tier* tier : tiers) rooms_.emplace_back(tier->State());
}

void TimedPins::Add(const Chain& chain, const EngineBlocks& blocks, absl::Duration time) {
  if (time <= absl::ZeroDuration() || !Live(chain.stamp())) return;
  const absl::Time until = clock_.Now() + std::min(time, kLongestKeep);
  MutexLock lock(mutex_);
  any_ = true;
  for (size_t index = 0; index < chain.ids().size(); ++index) {
    const ChunkInfo chunk = chain.At(index);
    if (!blocks.Has(chunk.position, chain.GroupAt(index)) && !Held(chunk.id)) continue;
    PinRequest* const wish = WishFor(chunk, chain.space().spec().tenant);
    if (wish == nullptr) return;
    wish->until = Live(wish->stamp) ? std::max(wish->until, until) : until;
    wish->stamp = chain.stamp();
    for (Level level = 0; level < rooms_.size(); ++level) Take(level, chunk.id, *wish);
  }
}

void TimedPins::Arrived(uint32_t level, const ChunkId& id) {
  if (!any_) return;
  MutexLock lock(mutex_);
  if (const auto found = wishes_.find(id); found != wishes_.end()) Take(level, id, found->second);
}

bool TimedPins::WouldKeep(uint32_t level, const ChunkId& id, uint64_t size_bytes) const {
  if (!any_) return false;
  MutexLock lock(mutex_);
  const auto found = wishes_.find(id);
  if (found == wishes_.end()) return false;
  const PinRequest& wish = found->second;
  const Room& room = rooms_[level];
  return room.shares.HeldBy(wish.tenant) + Charge(level, wish, size_bytes) <= room.limit_bytes;
}

void TimedPins::SetCapacity(uint32_t level, uint64_t capacity_bytes) {
  MutexLock lock(mutex_);
  Room& room = rooms_[level];
  room.limit_bytes = capacity_bytes / kTierPerShare;
  room.shares.SetLimit(room.limit_bytes);
}

void TimedPins::Tick() {
  if (!any_) return;
  const absl::Time now = clock_.Now();
  MutexLock lock(mutex_);
  for (size_t left = std::min(turns_.size(), kRenewalsPerTick); left > 0; --left) {
    const auto found = wishes_.find(turns_.front());
    turns_.pop_front();
    auto& [id, wish] = *found;
    if (!Live(wish.stamp)) wish.until = now;
    for (Level level = 0; level < rooms_.size(); ++level) {
      if (now >= wish.until) LetGo(level, wish);
      if (wish.copies[level].room != nullptr) Take(level, id, wish);
    }
    if (now < wish.until) {
      turns_.push_back(id);
    } else {
      wishes_.erase(found);
    }
  }
  any_ = !wishes_.empty();
}

uint64_t TimedPins::KeptBytes(uint32_t level) const {
  MutexLock lock(mutex_);
  return rooms_[level].kept_bytes;
}

// A tenant with a quota keeps the same part of that as others do of the tier.
uint64_t TimedPins::Charge(uint32_t level, const PinRequest& wish, uint64_t size_bytes) const {
  const double share = std::max(retention_.ShareOf(level, TagOf(wish.tenant)), kLeastShare);
  return static_cast<uint64_t>(static_cast<double>(size_bytes) / share);
}

bool TimedPins::Live(const Origin& stamp) const {
  return retention_.Judge(stamp) == Liveness::kLive;
}

bool TimedPins::Held(const ChunkId& id) const {
  return pool_.arena().Contains(id) ||
         std::ranges::any_of(tiers_, [&](const Tier* tier) { return tier->Contains(id); });
}

// Null if the tenant has as many as it may.
TimedPins::PinRequest* TimedPins::WishFor(const ChunkInfo& chunk, const std::string& tenant) {
  if (const auto found = wishes_.find(chunk.id); found != wishes_.end()) return &found->second;
  absl::StatusOr<FairLimiter::Permit> place = places_.Take(tenant);
  if (!place.ok()) return nullptr;
  turns_.push_back(chunk.id);
  return &(wishes_[chunk.id] = {.until = absl::InfinitePast(),
                                .stamp = {},
                                .size_bytes = chunk.size_bytes,
                                .tenant = tenant,
                                .place = *std::move(place),
                                .copies = std::vector<Copy>(rooms_.size())});
}

// Holds the copy that the tier has now, if it has one and the share allows.
void TimedPins::Take(uint32_t level, const ChunkId& id, PinRequest& wish) {
  Copy& copy = wish.copies[level];
  Pin pin = level == kPoolLevel ? pool_.arena().TryPin(id) : Pin();
  std::unique_ptr<TierPin> hold = level == kPoolLevel ? nullptr : tiers_[level - 1]->TryPin(id);
  if (!pin && hold == nullptr) return LetGo(level, wish);
  if (copy.room == nullptr) {
    Room& room = rooms_[level];
    if (room.holds_packs && tiers_[level - 1]->State().pinned_bytes > 2 * room.limit_bytes) return;
    auto claim = room.shares.Take(wish.tenant, Charge(level, wish, wish.size_bytes));
    if (!claim.ok()) return;
    copy.room = *std::move(claim);
    room.kept_bytes += wish.size_bytes;
  }
  copy.pin = std::move(pin);
  copy.hold = std::move(hold);
}

void TimedPins::LetGo(uint32_t level, PinRequest& wish) {
  if (wish.copies[level].room != nullptr) rooms_[level].kept_bytes -= wish.size_bytes;
  wish.copies[level] = {};
}

}  // namespace kvloft
