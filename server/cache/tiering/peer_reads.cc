#include "server/cache/tiering/peer_reads.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <utility>
#include <vector>

#include "server/cache/tiering/verify_read.h"

namespace kvloft {
namespace {

// Empty if the chain is a hit without them.
std::vector<ChunkInfo> LackedBefore(Hierarchy& hierarchy, const Chain& chain, size_t first,
                                    Level level) {
  std::vector<ChunkInfo> lacked;
  bool needed = false;
  for (size_t index = first; index < chain.ids().size(); ++index) {
    const ChunkId& id = chain.ids()[index];
    if (hierarchy.pool.arena().Contains(id) || hierarchy.FindPinnableTier(id) < level) continue;
    const uint32_t window = chain.space().spec().groups[chain.GroupAt(index)].window_chunks;
    lacked.push_back(chain.At(index));
    needed = needed || window == 0 || chain.positions() - lacked.back().position <= window;
  }
  if (!needed) lacked.clear();
  return lacked;
}

// Runs `done` when its last owner lets go.
struct Asking {
  ~Asking() { done(); }

  InflightGuard ticket;
  absl::AnyInvocable<void()> done;
};

bool Lends(const Hierarchy& hierarchy, Level level) {
  return hierarchy.reach(level) == TierScope::kLocal && hierarchy.guard(level).readable();
}

// Tries the pool, and then each local tier.
class PeerRead : public std::enable_shared_from_this<PeerRead> {
 public:
  PeerRead(Hierarchy& hierarchy, const ChunkInfo& chunk, Bytes pages, TierGuard::PagesOwner owner,
           Tier::ReadDone done)
      : ticket_(hierarchy.activity.Issue()),
        hierarchy_(hierarchy),
        chunk_(chunk),
        pages_(pages),
        owner_(std::move(owner)),
        done_(std::move(done)) {}

  // On a worker.
  void Start() {
    if (const std::optional<ReadResult> label = CopyFromPool()) return done_(*label);
    ReadFrom(1);
  }

 private:
  // A copy, so that a slow peer pins nothing.
  std::optional<ReadResult> CopyFromPool() {
    Pool& pool = hierarchy_.pool;
    const Pin pin = pool.arena().Find(chunk_.id);
    if (!pin || pin.chunk().size_bytes != chunk_.size_bytes || !pool.Back(pin).ok()) {
      return std::nullopt;
    }
    size_t at = 0;
    for (const Bytes& span : pool.Pages(pin)) {
      const size_t size_bytes = std::min(span.size(), chunk_.size_bytes - at);
      std::memcpy(pages_.data() + at, span.data(), size_bytes);
      at += size_bytes;
    }
    const uint64_t checksum = Checksum(chunk_, {pages_});
    if (!pin.sealed() || checksum == pin.placement().checksum) {
      return ReadResult{checksum, pin.chunk().origin};
    }
    DropDamaged(hierarchy_, pin);
    return std::nullopt;
  }

  void ReadFrom(Level level) {
    while (level < hierarchy_.end_level() &&
           !(Lends(hierarchy_, level) && hierarchy_.tier(level).Contains(chunk_.id))) {
      ++level;
    }
    if (level == hierarchy_.end_level()) return done_(absl::NotFoundError(""));
    hierarchy_.guard(level).Read(
        chunk_, {pages_}, owner_,
        [self = shared_from_this(), level](absl::StatusOr<ReadResult> label) {
          self->hierarchy_.workers.Post(
              [self, level, label = std::move(label)] { self->Verify(level, label); });
        });
  }

  void Verify(Level level, const absl::StatusOr<ReadResult>& label) {
    const std::optional<Miss> failure = JudgeRead(hierarchy_, level, chunk_, {pages_}, label);
    if (!failure) {
      hierarchy_.admissions[level - 1].NoteLent(chunk_.size_bytes);
      return done_(*label);
    }
    // The read may yet land in the pages, so they can take no other.
    if (failure == Miss::kTierDown) return done_(absl::NotFoundError(""));
    ReadFrom(level + 1);
  }

  const InflightGuard ticket_;
  Hierarchy& hierarchy_;
  const ChunkInfo chunk_;
  const Bytes pages_;
  const TierGuard::PagesOwner owner_;
  Tier::ReadDone done_;
};

}  // namespace

void AskPeers(Hierarchy& hierarchy, const Chain& chain, size_t first,
              absl::AnyInvocable<void()> done) {
  const auto asking = std::make_shared<Asking>();
  asking->ticket = hierarchy.activity.Issue();
  asking->done = std::move(done);
  for (Level level = 1; level < hierarchy.end_level(); ++level) {
    if (hierarchy.reach(level) != TierScope::kPeers) continue;
    const std::vector<ChunkInfo> lacked = LackedBefore(hierarchy, chain, first, level);
    if (lacked.empty()) continue;
    hierarchy.tier(level).Ask(lacked, [asking = asking]() mutable { asking = nullptr; });
  }
}

std::optional<Origin> FindForPeer(Hierarchy& hierarchy, const ChunkId& id) {
  if (const Pin pin = hierarchy.pool.arena().Find(id)) return pin.chunk().origin;
  for (Level level = 1; level < hierarchy.end_level(); ++level) {
    if (!Lends(hierarchy, level)) continue;
    if (const std::unique_ptr<TierPin> hold = hierarchy.tier(level).TryPin(id))
      return hold->origin();
  }
  return std::nullopt;
}

void ServePeerRead(Hierarchy& hierarchy, const ChunkInfo& chunk, Bytes pages,
                   TierGuard::PagesOwner owner, Tier::ReadDone done) {
  hierarchy.workers.Post(
      [loan = std::make_shared<PeerRead>(hierarchy, chunk, pages, std::move(owner),
                                         std::move(done))] { loan->Start(); });
}

}  // namespace kvloft
