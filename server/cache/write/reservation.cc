#include "server/cache/write/reservation.h"

#include <algorithm>

namespace kvloft {
namespace {

constexpr uint64_t kBytesPerSealTask = 2 * kMiB;

// Published chunks on their way to the cascades, which begin when the last owner lets go.
struct Sealing {
  ~Sealing() {
    for (const auto& cascade : cascades) cascade->Add(chain, request, ticket);
  }

  InflightGuard ticket;
  absl::Span<const std::unique_ptr<Cascade>> cascades;
  std::shared_ptr<const Chain> chain;
  uint32_t request = 0;
  std::vector<Pin> pins;
};

void ForgetUnverified(Hierarchy& hierarchy, const ChunkId& id) {
  Arena& arena = hierarchy.pool.arena();
  if (const Pin pin = arena.Find(id); pin && !pin.trusted()) arena.Erase(pin);
  for (Level level = 1; level < hierarchy.end_level(); ++level) {
    if (hierarchy.guard(level).readable()) hierarchy.tier(level).Discard(id);
  }
  // A tier that is down could not take the replacement, and its copy may well be good.
  if (hierarchy.HeldByTierThatIsDown(id)) hierarchy.suspects.Add(id);
}

StoreDrop DropFor(AllocError refusal) {
  if (refusal == AllocError::kFull) return StoreDrop::kPoolFull;
  return refusal == AllocError::kOverQuota ? StoreDrop::kOverQuota : StoreDrop::kPurged;
}

void SealOn(ThreadPool& checkers, Pool& pool, const std::shared_ptr<Sealing>& sealing) {
  const std::vector<Pin>& pins = sealing->pins;
  for (size_t begin = 0, end = 0; begin < pins.size(); begin = end) {
    for (uint64_t size_bytes = 0; end < pins.size() && size_bytes < kBytesPerSealTask; ++end) {
      size_bytes += pins[end].chunk().size_bytes;
    }
    checkers.Post([&pool, sealing, begin, end] {
      for (const Pin& pin : absl::MakeConstSpan(sealing->pins).subspan(begin, end - begin)) {
        pool.Seal(pin, Checksum(pin.chunk(), pool.Pages(pin)));
      }
    });
  }
}

}  // namespace

Reservation::Reservation(Hierarchy& hierarchy, std::shared_ptr<const Chain> chain,
                         const EngineBlocks& blocks, uint32_t slices)
    : hierarchy_(hierarchy),
      chain_(std::move(chain)),
      start_(blocks.start()),
      socket_(blocks.memory().SocketForStore(slices)),
      checkers_(blocks.memory().checkers()),
      began_(hierarchy_.clock.Now()),
      use_(hierarchy_.access_tracker.NoteStore(*chain_, blocks)) {
  hierarchy_.Touch(chain_->ids(), use_, Segment::kProven);
  held_already_ = result_.count = blocks.end() - blocks.start();
  std::optional<StoreDrop> full;
  for (size_t index = 0; index < chain_->ids().size(); ++index) {
    const ChunkInfo chunk = chain_->At(index);
    const uint32_t group = chain_->GroupAt(index);
    const bool offered = blocks.Has(chunk.position, group);
    if (offered && hierarchy_.suspects.Take(chunk.id)) ForgetUnverified(hierarchy_, chunk.id);
    if (KeepIfHeld(chunk.id, offered) || chunk.position < blocks.start()) continue;
    // A group with a window is meant to be sparse.
    if (!offered && chain_->space().spec().groups[group].window_chunks > 0) continue;
    const uint32_t before = chunk.position - blocks.start();
    held_already_ = std::min(held_already_, before);
    if (offered && !full) full = TakeRoom(index);
    if (offered && full) hierarchy_.dropped_stores.Add(*full, 1);
    if ((!offered || full) && before < result_.count) {
      result_ = {before, offered ? NameOf(*full) : "left_out"};
    }
  }
  if (full)
    hierarchy_.access_tracker.NoteFate(*chain_, start_ + result_.count, blocks.end(),
                                       Fate::kDeclined);
}

// Pins go head first, with the allocations, so a head may evict its own tail and not the reverse.
bool Reservation::KeepIfHeld(const ChunkId& id, bool offered) {
  const bool wanted = offered && hierarchy_.read_costs.TakeWantedInPool(id);
  if (!wanted && hierarchy_.FindPinnableTier(id) < hierarchy_.end_level()) return true;
  Pin pin = hierarchy_.pool.arena().TryPin(id);
  if (!pin) return hierarchy_.pool.arena().Contains(id);
  only_copies_.push_back(std::move(pin));
  return true;
}

std::optional<StoreDrop> Reservation::TakeRoom(size_t index) {
  Arena& arena = hierarchy_.pool.arena();
  ChunkInfo chunk = chain_->At(index);
  chunk.origin = chain_->stamp();
  if (chunk.size_bytes > arena.capacity_bytes()) return StoreDrop::kTooLarge;
  AllocError refusal{};
  Pin pin = arena.Allocate(chunk, Segment::kProven, &refusal, socket_);
  if (!pin) return DropFor(refusal);
  rooms_.push_back({index, std::move(pin)});
  return std::nullopt;
}

std::optional<StoreDrop> Reservation::InTheWayOfPurge() const {
  if (purged()) return StoreDrop::kPurged;
  if (hierarchy_.retention.HoldsUpPurge(began_)) return StoreDrop::kIncomplete;
  return std::nullopt;
}

void Reservation::Publish(absl::Span<const std::unique_ptr<Cascade>> cascades,
                          InflightGuard ticket) {
  Pool& pool = hierarchy_.pool;
  const auto sealing = std::make_shared<Sealing>();
  sealing->ticket = std::move(ticket);
  sealing->cascades = cascades;
  sealing->chain = chain_;
  sealing->request = use_.request;
  for (Room& room : rooms_) {
    pool.Pad(room.pin);
    // Unless another store of the same key was quicker, or a purge.
    if (!pool.arena().Publish(room.pin)) continue;
    hierarchy_.counters[kPoolLevel].written_bytes += room.pin.chunk().size_bytes;
    hierarchy_.timed_pins.Arrived(kPoolLevel, room.pin.chunk().id);
    if (room.checksum) {
      pool.Seal(room.pin, *room.checksum);
    } else {
      sealing->pins.push_back(std::move(room.pin));
    }
  }
  if (!rooms_.empty()) pool.arena().Touch(chain_->ids(), use_);
  hierarchy_.access_tracker.NoteFate(*chain_, start_, start_ + result_.count, Fate::kStored);
  SealOn(checkers_ != nullptr ? *checkers_ : hierarchy_.workers, pool, sealing);
}

void Reservation::GiveUp(StoreDrop reason) {
  hierarchy_.dropped_stores.Add(reason, rooms_.size());
  hierarchy_.access_tracker.NoteFate(*chain_, start_ + held_already_, start_ + result_.count,
                                     Fate::kFailed);
}

}  // namespace kvloft
