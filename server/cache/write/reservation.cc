#include "server/cache/write/reservation.h"

#include <algorithm>
#include <utility>

#include "common/countdown.h"

namespace kvloft {
namespace {

constexpr uint64_t kBytesPerSealTask = 2 * kMiB;

StoreDrop DropFor(AllocError refusal) {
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
                         const EngineBlocks& blocks, uint32_t slices)
    : cache_(cache),
      pool_(cache.tiers.pool()),
      chain_(std::move(chain)),
      start_(blocks.start()),
      socket_(blocks.memory().SocketForStore(slices)),
      checksum_pool_(blocks.memory().checkers()),
      began_(cache_.runtime.clock.Now()),
      access_(cache_.feedback.accesses.RecordStore(*chain_, blocks)) {
  cache_.tiers.Touch(chain_->ids(), access_, Segment::kProtected);
  held_already_ = result_.count = blocks.end() - blocks.start();
  std::optional<StoreDrop> full;
  for (size_t index = 0; index < chain_->ids().size(); ++index) {
    const ChunkInfo chunk = chain_->At(index);
    const uint32_t group = chain_->GroupAt(index);
    const bool offered = blocks.Has(chunk.position, group);
    if (offered && cache_.suspects.Take(chunk.id)) DiscardUnverifiedCopies(chunk.id);
    if (PinIfCached(chunk.id, offered) || chunk.position < blocks.start()) continue;
    // An engine offers only some chunks of a group with a window, so a gap there is no loss.
    if (!offered && chain_->space().spec().groups[group].window_chunks > 0) continue;
    const uint32_t before = chunk.position - blocks.start();
    held_already_ = std::min(held_already_, before);
    if (offered && !full) full = Allocate(index);
    if (offered && full) cache_.dropped_chunks.Add(*full, 1);
    if ((!offered || full) && before < result_.count) {
      result_ = {before, offered ? NameOf(*full) : "left_out"};
    }
  }
  if (full)
    cache_.feedback.accesses.RecordFate(*chain_, start_ + result_.count, blocks.end(),
                                        Fate::kDeclined);
}

// Returns whether the chunk needs no copy. If only the pool has it, it is pinned. Pins and
// allocations both go head first, so a chain's head may evict its tail, but never the reverse.
bool Reservation::PinIfCached(const ChunkId& id, bool offered) {
  const bool wanted = offered && cache_.feedback.read_costs.TakeWantedInPool(id);
  if (!wanted && cache_.tiers.FindPinnableTier(id) < cache_.tiers.end_level()) return true;
  Pin pin = pool_.arena().TryPin(id);
  if (!pin) return pool_.arena().Contains(id);
  only_copies_.push_back(std::move(pin));
  return true;
}

std::optional<StoreDrop> Reservation::Allocate(size_t index) {
  Arena& arena = pool_.arena();
  ChunkInfo chunk = chain_->At(index);
  chunk.origin = chain_->stamp();
  if (chunk.size_bytes > arena.capacity_bytes()) return StoreDrop::kTooLarge;
  AllocError refusal{};
  Pin pin = arena.Allocate(chunk, Segment::kProtected, &refusal, socket_);
  if (!pin) return DropFor(refusal);
  slots_.push_back({index, std::move(pin)});
  return std::nullopt;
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
  Cascade::UnfilledByIndex unfilled;
  for (const std::unique_ptr<Cascade>& cascade : cascades) {
    if (slots_.empty() || !cascade->TakesUnfilled()) continue;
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
    cache_.timed_pins.Arrived(kPoolLevel, slot.pin.chunk().id);
    if (slot.checksum) {
      pool_.Seal(slot.pin, *slot.checksum);
    } else {
      unsealed.push_back(std::move(slot.pin));
    }
  }
  if (!slots_.empty()) pool_.arena().Touch(chain_->ids(), access_);
  cache_.feedback.accesses.RecordFate(*chain_, start_, start_ + result_.count, Fate::kStored);
  std::vector<Cascade*> remaining;
  for (const std::unique_ptr<Cascade>& cascade : cascades) remaining.push_back(cascade.get());
  for (const auto& [cascade, declined] : written_through_) {
    std::erase(remaining, cascade);
    cache_.feedback.accesses.RecordFate(*chain_, declined.begin, declined.end, Fate::kDeclined);
  }
  SealInBackground(checksum_pool_ != nullptr ? *checksum_pool_ : cache_.runtime.workers, pool_,
                   std::move(unsealed),
                   [remaining = std::move(remaining), &accesses = cache_.feedback.accesses,
                    chain = chain_, request = access_.request, inflight = std::move(inflight)] {
                     for (Cascade* cascade : remaining) {
                       const Cascade::Declined declined = *cascade->Add(chain, request, inflight);
                       accesses.RecordFate(*chain, declined.begin, declined.end, Fate::kDeclined);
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
