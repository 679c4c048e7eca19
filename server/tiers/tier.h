// A secondary tier: slower and larger than the pool, and talking to the pool alone.
//
// Any thread may call it, under a lock too: no call waits for storage. Callbacks run on another
// thread with no lock held, exactly once.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "common/mapping.h"
#include "server/core/chunk.h"
#include "server/core/observer.h"
#include "server/core/retention_rules.h"
#include "server/core/usage.h"
#include "server/policy/forecast.h"

namespace kvloft {

// Whose chunks a tier holds: this daemon's, those of all that share it, or other daemons' own.
enum class TierScope : uint8_t { kLocal, kShared, kPeers };

// One drive of a disk tier.
struct DriveState {
  std::string path;
  bool in_service = false;  // It may be unhealthy all the same, such as when it is full.
  bool healthy = false;
  uint64_t capacity_bytes = 0;  // 0 while it is out of service.
  uint64_t used_bytes = 0;
  uint64_t errors = 0;
  std::string last_error;
};

// What a tier, the pool included, knows of itself.
struct TierState {
  void Add(const ArenaUsage& usage) {
    capacity_bytes += usage.capacity_bytes;
    used_bytes += usage.used_bytes;
    pinned_bytes += usage.pinned_bytes;
    chunks += usage.chunks;
    evicted_chunks += usage.evicted_chunks;
    damaged_at_start += usage.damaged_at_start;
    purged_chunks += usage.purged_chunks;
    expired_chunks += usage.expired_chunks;
    for (const auto& [tenant, bytes] : usage.used_bytes_by_tenant) {
      used_bytes_by_tenant[tenant] += bytes;
    }
  }

  std::string name;
  std::string type;
  std::string detail;  // For people: where it lies and how it is reached.
  TierScope reach = TierScope::kLocal;
  // How much must be asked of it at a time to keep it busy. Like the capacity, it may change.
  uint64_t window_bytes = 64 * kMiB;
  uint64_t window_chunks = 256;
  bool healthy = true;
  uint64_t capacity_bytes = 0;
  uint64_t used_bytes = 0;
  uint64_t pinned_bytes = 0;
  uint64_t chunks = 0;
  uint64_t evicted_chunks = 0;
  uint64_t damaged_at_start = 0;  // Records and chunks that recovery had to leave out.
  uint64_t purged_chunks = 0;
  uint64_t expired_chunks = 0;
  uint64_t read_by_others_bytes = 0;  // Of what this daemon has written to a shared tier.
  std::map<NameTag, uint64_t> used_bytes_by_tenant;
  // Of what the tier does by itself. The cache counts the reads and writes that fail.
  uint64_t io_errors = 0;
  std::string last_error;
  std::vector<DriveState> drives;
};

// Keeps a chunk from eviction for as long as it exists.
class TierPin {
 public:
  virtual ~TierPin() = default;
  // Only a tier of TierScope::kLocal must know it.
  virtual Origin origin() const { return {}; }
};

// What was written with a chunk's bytes.
struct ReadResult {
  uint64_t checksum = 0;
  Origin origin;
  // The chunk's size, if the tier has found the checksum right itself. It has then called back on
  // a thread that may do the rest of a promotion.
  uint32_t verified_bytes = 0;
};

class Tier {
 public:
  // The caller verifies the label, unless the tier has. NotFound if the tier lacks the chunk,
  // DataLoss if its bytes are gone, Aborted if a part of the tier failed and the rest works.
  using ReadDone = absl::AnyInvocable<void(absl::StatusOr<ReadResult>)>;
  using ProbeDone = absl::AnyInvocable<void(absl::Status)>;
  using EraseDone = absl::AnyInvocable<void(absl::Status)>;
  // ResourceExhausted if nothing can be evicted to make room, Aborted if the chunk is not live.
  using WriteDone = absl::AnyInvocable<void(absl::StatusOr<std::unique_ptr<TierPin>>)>;

  // No read or write may be under way. A scrub that is ends with an error.
  virtual ~Tier() = default;

  // A tier of TierScope::kPeers has no index. This finds out who holds the chunks, for the calls
  // below.
  virtual void Ask(const std::vector<ChunkInfo>& /*chunks*/, absl::AnyInvocable<void()> done) {
    done();
  }

  virtual bool Contains(const ChunkId& id) const = 0;
  // Null if the tier lacks the chunk.
  virtual std::unique_ptr<TierPin> TryPin(const ChunkId& id) = 0;
  // The same for each id in order. A tier may have a quicker way.
  virtual std::vector<std::unique_ptr<TierPin>> TryPinAll(absl::Span<const ChunkId> ids) {
    std::vector<std::unique_ptr<TierPin>> holds(ids.size());
    for (size_t i = 0; i < ids.size(); ++i) holds[i] = TryPin(ids[i]);
    return holds;
  }
  // Marks a chain, given head first, as just used.
  virtual void Touch(absl::Span<const ChunkId> chain, const Access& use) = 0;

  // `pages` are page-aligned, and add up to the chunk's size rounded up to a page. The
  // list itself need not outlast the call.
  virtual void Read(const ChunkId& id, absl::Span<const Bytes> pages, ReadDone done) = 0;
  virtual void Write(const ChunkInfo& chunk, uint64_t checksum, std::vector<Bytes> pages,
                     WriteDone done) = 0;
  // The read or write of this chunk has missed its deadline. A tier of several parts leaves out the
  // one that hangs, and returns true if the others go on.
  virtual bool Isolate(const ChunkId& /*overdue*/) { return false; }
  // Forgets a chunk whose bytes have turned out wrong.
  virtual void Discard(const ChunkId& id) = 0;

  // Replaces the observer, which may be null. The former one is not running once this returns.
  virtual void Observe(const Observer& observer) = 0;
  // Appends the next few chunks that it holds to `ids`.
  virtual ListCursor List(uint64_t cursor, std::vector<ChunkId>& ids) const = 0;

  // From its return on, the tier lacks every chunk that is not live under `rules`: for every call
  // above, so such a chunk can be written afresh. It comes before any read or write, and again
  // after each change. They are the pool's rules, and the origins in the calls above are under the
  // pool's ledger. The tier goes by the ledger that the rules list for each of its places, and does
  // not use a place that they do not list.
  virtual void SetRules(std::shared_ptr<const RetentionRules> rules) = 0;
  // Makes the purges of the last rules survive a power loss, and erases the bytes of every chunk
  // that is purged or expired: also of those that were evicted before, or are being written. It is
  // called at start-up, after each purge and now and then under a TTL, never twice at once, and
  // must cost next to nothing when there is nothing to do. It may take long, but must end.
  virtual void EraseDead(EraseDone done) = 0;
  // One for each location in its settings, with the purges that it has found there or heard of. It
  // is asked every tick, so a pointer changes only with what it points to.
  virtual std::vector<PlaceReport> Places() const = 0;

  // Makes a round trip to the storage, with a write unless the tier is read-only: at start-up, and
  // while the tier is failing, never twice at once. InvalidArgument if the settings cannot work,
  // ResourceExhausted if the storage is full. `done` may run at once.
  virtual void Probe(ProbeDone done) = 0;

  virtual TierState State() const = 0;
};

}  // namespace kvloft
