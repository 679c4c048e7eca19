// A secondary tier: slower and larger than the pool, and talking to the pool alone.
//
// Any thread may call it, under a lock too: no call waits for storage. Callbacks run on another
// thread with no lock held, exactly once.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "common/mapping.h"
#include "server/arena/chunk.h"
#include "server/arena/observer.h"
#include "server/arena/usage.h"
#include "server/policy/forecast.h"

namespace kvloft {

// What a tier, the pool included, knows of itself.
struct TierState {
  void Add(const ArenaUsage& usage) {
    capacity_bytes += usage.capacity_bytes;
    used_bytes += usage.used_bytes;
    pinned_bytes += usage.pinned_bytes;
    chunks += usage.chunks;
    evicted_chunks += usage.evicted_chunks;
    damaged_at_start += usage.damaged_at_start;
  }

  std::string name;
  std::string type;
  std::string detail;  // For people: where it lies and how it is reached.
  bool healthy = true;
  uint64_t capacity_bytes = 0;
  uint64_t used_bytes = 0;
  uint64_t pinned_bytes = 0;
  uint64_t chunks = 0;
  uint64_t evicted_chunks = 0;
  uint64_t damaged_at_start = 0;  // Records and chunks that recovery had to leave out.
};

// Keeps a chunk from eviction for as long as it exists.
class Hold {
 public:
  virtual ~Hold() = default;
};

class Tier {
 public:
  // Gets the checksum that was written with the bytes; the caller verifies it. NotFound if the
  // tier lacks the chunk, DataLoss if its bytes are gone.
  using ReadDone = absl::AnyInvocable<void(absl::StatusOr<uint64_t>)>;
  // ResourceExhausted if nothing can be evicted to make room.
  using WriteDone = absl::AnyInvocable<void(absl::StatusOr<std::unique_ptr<Hold>>)>;

  // No read or write may be under way.
  virtual ~Tier() = default;

  virtual bool Contains(const ChunkId& id) const = 0;
  // Null if the tier lacks the chunk.
  virtual std::unique_ptr<Hold> Keep(const ChunkId& id) = 0;
  // Marks a chain, given head first, as just used.
  virtual void Touch(absl::Span<const ChunkId> chain, const Use& use) = 0;

  // `pages` are page-aligned, and add up to the chunk's size rounded up to a page. The
  // list itself need not outlast the call.
  virtual void Read(const ChunkId& id, absl::Span<const Bytes> pages, ReadDone done) = 0;
  virtual void Write(const ChunkInfo& chunk, uint64_t checksum, std::vector<Bytes> pages,
                     WriteDone done) = 0;
  // Forgets a chunk whose bytes have turned out wrong.
  virtual void Discard(const ChunkId& id) = 0;

  // Replaces the observer, which may be null. The former one is not running once this returns.
  virtual void Observe(const Observer& observer) = 0;
  // Appends the next few chunks that it holds to `ids`.
  virtual ListCursor List(uint64_t cursor, std::vector<ChunkId>& ids) const = 0;

  virtual TierState State() const = 0;
};

}  // namespace kvloft
