#include "server/cache/reservation.h"

namespace kvloft {
namespace {

constexpr uint64_t kBytesPerSealTask = 2 * kMiB;

// Published chunks on their way to the cascades, which begin when the last owner lets go.
struct Sealing {
  ~Sealing() {
    for (const auto& cascade : cascades) cascade->Add(chain, ticket);
  }

  Ticket ticket;
  absl::Span<const std::unique_ptr<Cascade>> cascades;
  std::shared_ptr<const Chain> chain;
  std::vector<Pin> pins;
};

void SealOnWorkers(Hierarchy& hierarchy, const std::shared_ptr<Sealing>& sealing) {
  const std::vector<Pin>& pins = sealing->pins;
  for (size_t begin = 0, end = 0; begin < pins.size(); begin = end) {
    for (uint64_t size_bytes = 0; end < pins.size() && size_bytes < kBytesPerSealTask; ++end) {
      size_bytes += pins[end].chunk().size_bytes;
    }
    hierarchy.workers.Post([&pool = hierarchy.pool, sealing, begin, end] {
      for (const Pin& pin : absl::MakeConstSpan(sealing->pins).subspan(begin, end - begin)) {
        pool.Seal(pin, Checksum(pin.chunk(), pool.Pages(pin)));
      }
    });
  }
}

}  // namespace

Reservation::Reservation(Hierarchy& hierarchy, std::shared_ptr<const Chain> chain,
                         const EngineBlocks& blocks)
    : hierarchy_(hierarchy), chain_(std::move(chain)) {
  Arena& arena = hierarchy_.pool.arena();
  hierarchy_.Touch(chain_->ids(), Standing::kProven);
  std::vector<size_t> missing;
  for (size_t index = 0; index < chain_->ids().size(); ++index) {
    const ChunkInfo chunk = chain_->At(index);
    if (hierarchy_.FindBelowPool(chunk.id) < hierarchy_.end_level()) continue;
    if (Pin pin = arena.Find(chunk.id)) {
      only_copies_.push_back(std::move(pin));  // A tail must not evict its own head.
    } else if (blocks.Has(chunk.position, chain_->GroupAt(index))) {
      missing.push_back(index);
    }
  }
  result_.count = blocks.end() - blocks.start();
  held_already_ =
      missing.empty() ? result_.count : chain_->At(missing.front()).position - blocks.start();
  for (const size_t index : missing) {
    const ChunkInfo chunk = chain_->At(index);
    Pin pin = arena.Allocate(chunk);
    if (!pin) {
      const StoreDrop reason =
          chunk.size_bytes > arena.capacity_bytes() ? StoreDrop::kTooLarge : StoreDrop::kPoolFull;
      hierarchy_.dropped_stores.Add(reason, missing.size() - rooms_.size());
      result_ = {chunk.position - blocks.start(), NameOf(reason)};
      break;
    }
    rooms_.push_back({index, std::move(pin)});
  }
}

void Reservation::Publish(absl::Span<const std::unique_ptr<Cascade>> cascades, Ticket ticket) {
  Pool& pool = hierarchy_.pool;
  const auto sealing = std::make_shared<Sealing>();
  sealing->ticket = std::move(ticket);
  sealing->cascades = cascades;
  sealing->chain = chain_;
  for (Room& room : rooms_) {
    if (!pool.arena().Publish(room.pin)) continue;  // Another store of the same key was quicker.
    hierarchy_.counters[kPoolLevel].written_bytes += room.pin.chunk().size_bytes;
    if (room.checksum) {
      pool.Seal(room.pin, *room.checksum);
    } else {
      sealing->pins.push_back(std::move(room.pin));
    }
  }
  if (!rooms_.empty()) pool.arena().Touch(chain_->ids());
  SealOnWorkers(hierarchy_, sealing);
}

}  // namespace kvloft
