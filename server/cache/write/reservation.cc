#include "server/cache/write/reservation.h"

#include <algorithm>
#include <utility>

#include "common/countdown.h"

namespace kvloft {
namespace {

constexpr uint64_t kBytesPerSealTask = 2 * kMiB;

std::optional<StoreDrop> DropFor(AllocError refusal) {
  if (refusal == AllocError::kDeclined) return std::nullopt;
  if (refusal == AllocError::kFull) return StoreDrop::kPoolFull;
  return refusal == AllocError::kOverQuota ? StoreDrop::kOverQuota : StoreDrop::kPurged;
}

// Checksums and seals the chunks on `threads`, and then runs `sealed` while they are still pinned.
void SealInBackground(ThreadPool& threads, Pool& pool, std::vector<Pin> unsealed,
                      absl::AnyInvocable<void()> sealed) {
  if (unsealed.empty()) return sealed();
  const auto pins = std::make_shared<const std::vector<Pin>>(std::move(unsealed));
  std::vector<absl::Span<const Pin>> tasks;
  for (size_t begin = 0, end = 0; begin < pins->size(); begin = end) {
    for (uint64_t size_bytes = 0; end < pins->size() && size_bytes < kBytesPerSealTask; ++end) {
      size_bytes += (*pins)[end].chunk().size_bytes;
    }
    tasks.push_back(absl::MakeConstSpan(*pins).subspan(begin, end - begin));
  }
  const auto countdown = std::make_shared<Countdown>(
      tasks.size(), [pins = pins, sealed = std::move(sealed)]() mutable {
        sealed();
        pins = nullptr;  // Before `sealed` is destroyed, which may end a drain.
      });
  for (const absl::Span<const Pin> task : tasks) {
    threads.Post([&pool, countdown, task] {
      for (const Pin& pin : task) pool.Seal(pin, Checksum(pin.chunk(), pool.Pages(pin)));
      countdown->TaskEnded();
    });
  }
}

}  // namespace

Reservation::Reservation(const Dependencies& cache, std::shared_ptr<const Chain> chain,
                         const EngineBlocks& blocks, uint32_t slices, const Terms& terms)
    : cache_(cache),
      pool_(cache.tiers.pool()),
      chain_(std::move(chain)),
      start_(blocks.start()),
      end_(blocks.end()),
      engine_(terms.engine),
      is_offer_(terms.is_offer()),
      socket_(blocks.memory().SocketForStore(slices)),
      checksum_pool_(blocks.memory().checkers()),
      began_(cache_.runtime.clock.Now()) {
  held_already_ = result_.count = end_ - start_;
  if (is_offer_) {
    ReserveOffer(blocks, terms.origins);
  } else {
    ReserveStore(blocks, terms.kept);
  }
}

void Reservation::ReserveStore(const EngineBlocks& blocks, bool kept) {
  AccessTracker& accesses = cache_.feedback.accesses;
  access_ = accesses.RecordStore(*chain_, blocks);
  cache_.tiers.Touch(chain_->ids(), access_, Segment::kProtected);
  const std::vector<Fate> fates =
      engine_ ? accesses.Fates(*chain_, start_, end_) : std::vector<Fate>();
  // A chunk gets to a tier only through the pool.
  const bool may_decline =
      engine_ && engine_->exclusive && !kept && !cache_.tiers.AnyTierWritable();
  std::optional<Refusal> refusal;
  for (size_t index = 0; index < chain_->ids().size(); ++index) {
    const ChunkInfo chunk = chain_->At(index);
    const uint32_t group = chain_->GroupAt(index);
    const bool has_blocks = blocks.Has(chunk.position, group);
    const uint32_t before = chunk.position - start_;
    if (has_blocks) with_blocks_.push_back(chunk.id);
    if (has_blocks && engine_ && fates[before] == Fate::kWanted) wanted_.push_back(chunk.id);
    if (has_blocks && cache_.suspects.Take(chunk.id)) DiscardUnverifiedCopies(chunk.id);
    if (PinIfCached(chunk.id, has_blocks) || chunk.position < start_) continue;
    // An engine stores only some chunks of a group with a window, so a gap there is no loss.
    if (!has_blocks && chain_->space().spec().groups[group].window_chunks > 0) continue;
    held_already_ = std::min(held_already_, before);
    if (has_blocks && !refusal) {
      const Room::Limit limit = may_decline ? LimitFor(chunk, fates[before]) : Room::Limit::kAny;
      refusal = Allocate(index, chain_->stamp(), {.limit = limit});
    }
    if (has_blocks && refusal && refusal->drop) cache_.dropped_chunks.Add(*refusal->drop, 1);
    if (before >= result_.count) continue;
    if (!has_blocks) {
      result_ = {before, "left_out"};
    } else if (refusal) {
      result_ = {before, refusal->drop ? NameOf(*refusal->drop) : NameOf(Miss::kOnEngine)};
    }
  }
  if (refusal) accesses.RecordFate(*chain_, start_ + result_.count, end_, Fate::kDeclined);
  if (engine_) result_.origins = Origins();
}

// An offer is no use of its chain, so it touches nothing and teaches nothing. The pool takes
// its chunks even if a tier has them.
void Reservation::ReserveOffer(const EngineBlocks& blocks, absl::Span<const Origin> origins) {
  const std::vector<LastUse> uses = cache_.feedback.accesses.LastUses(*chain_, start_, end_);
  cache_.feedback.accesses.RecordFate(*chain_, start_, end_, Fate::kStored);
  access_.request = uses.back().request;  // Admission judges it as it did that request's store.
  // The copies that the pool still has are pinned first, since they would be the first victims.
  std::vector<size_t> missing;
  for (size_t index = chain_->Index(start_, 0); index < chain_->Index(end_, 0); ++index) {
    const ChunkInfo chunk = chain_->At(index);
    if (!blocks.Has(chunk.position, chain_->GroupAt(index))) continue;
    with_blocks_.push_back(chunk.id);
    last_uses_.push_back(uses[chunk.position - start_]);
    if (Pin pin = pool_.arena().TryPin(chunk.id)) {
      only_copies_.push_back(std::move(pin));
    } else if (!pool_.arena().Contains(chunk.id)) {
      missing.push_back(index);
    }
  }
  for (const size_t index : missing) {
    const ChunkInfo chunk = chain_->At(index);
    const uint32_t before = chunk.position - start_;
    held_already_ = std::min(held_already_, before);
    const bool kept = cache_.timed_pins.WouldPin(kPoolLevel, chunk.id, chunk.size_bytes);
    const std::optional<Refusal> refusal =
        Allocate(index, origins[before], {.offered = kept ? nullptr : &uses[before]});
    if (!refusal) continue;
    result_ = {before, refusal->drop ? NameOf(*refusal->drop) : NameOf(Miss::kDeclined)};
    break;
  }
}

// Returns whether the chunk needs no copy. If only the pool has it, it is pinned. Pins and
// allocations both go head first, so a chain's head may evict its tail, but never the reverse.
bool Reservation::PinIfCached(const ChunkId& id, bool has_blocks) {
  const bool wanted = has_blocks && cache_.feedback.read_costs.TakeWantedInPool(id);
  if (!wanted && cache_.tiers.FindPinnableTier(id) < cache_.tiers.end_level()) return true;
  Pin pin = pool_.arena().TryPin(id);
  if (!pin) return pool_.arena().Contains(id);
  only_copies_.push_back(std::move(pin));
  return true;
}

// What a copy of a chunk that the engine holds may evict. One that the pool has given up before
// evicts nothing, or every turn of a conversation would copy its whole prompt again.
Room::Limit Reservation::LimitFor(const ChunkInfo& chunk, Fate fate) const {
  if (fate == Fate::kWanted || cache_.timed_pins.WouldPin(kPoolLevel, chunk.id, chunk.size_bytes)) {
    return Room::Limit::kAny;
  }
  return fate == Fate::kOnEngine ? Room::Limit::kFreeSpace : Room::Limit::kHeldChunks;
}

std::optional<Reservation::Refusal> Reservation::Allocate(size_t index, const Origin& origin,
                                                          const Room& room) {
  Arena& arena = pool_.arena();
  ChunkInfo chunk = chain_->At(index);
  chunk.origin = origin;
  if (chunk.size_bytes > arena.capacity_bytes()) return Refusal{StoreDrop::kTooLarge};
  AllocError error{};
  Pin pin = arena.Allocate(chunk, room, &error, socket_);
  if (!pin) return Refusal{DropFor(error)};
  slots_.push_back({index, std::move(pin)});
  return std::nullopt;
}

// Each position's origin is that of its oldest copy, or else this store's own.
std::vector<std::string> Reservation::Origins() const {
  std::vector<std::string> origins;
  origins.reserve(end_ - start_);
  for (uint32_t position = start_; position < end_; ++position) {
    Origin oldest = chain_->stamp();
    for (uint32_t group = 0; group < chain_->space().groups(); ++group) {
      const auto origin = cache_.tiers.FindOrigin(chain_->ids()[chain_->Index(position, group)]);
      if (!origin) continue;
      oldest.stored_at_seconds = std::min(oldest.stored_at_seconds, origin->stored_at_seconds);
    }
    origins.push_back(cache_.feedback.engine_caches.WriteOrigin(oldest));
  }
  return origins;
}

// Gives the chunks their places in the pool's order, and records what has become of them.
void Reservation::RankPublished() {
  Arena& arena = pool_.arena();
  if (is_offer_) return arena.PlaceOffered(with_blocks_, last_uses_);
  if (!slots_.empty()) arena.Touch(chain_->ids(), access_);
  AccessTracker& accesses = cache_.feedback.accesses;
  if (!engine_) {
    arena.Hold(with_blocks_, kNoHolder);
    return accesses.RecordFate(*chain_, start_, start_ + result_.count, Fate::kStored);
  }
  accesses.RecordFate(*chain_, start_, end_, Fate::kOnEngine);
  for (const ChunkId& id : wanted_) {
    if (const Pin pin = arena.Find(id)) arena.Share(pin);
  }
  if (engine_->exclusive) arena.Hold(with_blocks_, engine_->holder);
}

// Drops the copies of a suspect chunk, so that this store replaces them.
void Reservation::DiscardUnverifiedCopies(const ChunkId& id) {
  Arena& arena = pool_.arena();
  if (const Pin pin = arena.Find(id); pin && !pin.trusted()) arena.Erase(pin);
  const TierStack& tiers = cache_.tiers;
  for (Level level = 1; level < tiers.end_level(); ++level) {
    if (tiers.guard(level).readable()) tiers.tier(level).Discard(id);
  }
  // A tier that is down could not take the replacement, and its copy may well be good.
  if (tiers.HeldByTierThatIsDown(id)) cache_.suspects.Add(id);
}

std::optional<StoreDrop> Reservation::BlocksPurge() const {
  if (purged()) return StoreDrop::kPurged;
  if (cache_.retention.HoldsUpPurge(began_)) return StoreDrop::kIncomplete;
  return std::nullopt;
}

void Reservation::StartWriteThrough(absl::Span<const std::unique_ptr<Cascade>> cascades,
                                    InflightTracker& undrained) {
  if (slots_.empty()) return;
  Cascade::UnfilledByIndex unfilled;
  for (const std::unique_ptr<Cascade>& cascade : cascades) {
    if (!cascade->TakesUnfilled()) continue;
    for (Slot& slot : slots_) {
      if (slot.source != nullptr) break;
      pool_.Pad(slot.pin);
      slot.source = std::make_shared<WriteSource>(pool_.Pages(slot.pin));
      slot.pin_for_tiers = std::make_shared<Pin>(slot.pin.Duplicate());
      unfilled[slot.index] = {slot.source, slot.pin_for_tiers};
    }
    if (const auto declined = cascade->Add(chain_, access_.request, undrained.Begin(), unfilled)) {
      written_through_.emplace_back(cascade.get(), *declined);
    }
  }
}

void Reservation::Publish(absl::Span<const std::unique_ptr<Cascade>> cascades,
                          InflightGuard inflight) {
  std::vector<Pin> unsealed;
  for (Slot& slot : slots_) {
    pool_.Pad(slot.pin);
    // This fails if another store of the same key was quicker, or if a purge has come.
    if (!pool_.arena().Publish(slot.pin)) continue;
    cache_.tiers.counters(kPoolLevel).written_bytes += slot.pin.chunk().size_bytes;
    if (is_offer_) cache_.tiers.counters(kPoolLevel).offered_bytes += slot.pin.chunk().size_bytes;
    cache_.timed_pins.Arrived(kPoolLevel, slot.pin.chunk().id);
    if (slot.checksum) {
      pool_.Seal(slot.pin, *slot.checksum);
    } else {
      unsealed.push_back(std::move(slot.pin));
    }
  }
  RankPublished();
  std::vector<Cascade*> remaining;
  for (const std::unique_ptr<Cascade>& cascade : cascades) remaining.push_back(cascade.get());
  // What an engine holds stays on record as that, whatever a tier makes of it.
  const auto record = [&accesses = cache_.feedback.accesses, chain = chain_,
                       held = engine_.has_value()](const Cascade::Declined& declined) {
    if (!held) accesses.RecordFate(*chain, declined.begin, declined.end, Fate::kDeclined);
  };
  for (const auto& [cascade, declined] : written_through_) {
    std::erase(remaining, cascade);
    record(declined);
  }
  SealInBackground(checksum_pool_ != nullptr ? *checksum_pool_ : cache_.runtime.workers, pool_,
                   std::move(unsealed),
                   [remaining = std::move(remaining), record, chain = chain_,
                    request = access_.request, inflight = std::move(inflight)] {
                     for (Cascade* cascade : remaining) {
                       record(*cascade->Add(chain, request, inflight));
                     }
                   });
}

void Reservation::Abort(StoreDrop reason) {
  for (const Slot& slot : slots_) {
    if (slot.source != nullptr) slot.source->Abandon();
  }
  cache_.dropped_chunks.Add(reason, slots_.size());
  cache_.feedback.accesses.RecordFate(*chain_, start_ + held_already_, start_ + result_.count,
                                      Fate::kFailed);
}

}  // namespace kvloft
