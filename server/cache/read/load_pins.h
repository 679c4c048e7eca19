// The pool's pins for one load. It pins all the chunks that the lease has pinned in one call, which
// takes no further space, so the load gets from its first batch to its last without the pool's
// lock. Not thread-safe.
#pragma once

#include <cstdint>
#include <vector>

#include "server/cache/read/lease.h"

namespace kvloft {

class LoadPins {
 public:
  // `chunks` are some of the lease's. `request` is that of Arena::RecordLoad.
  LoadPins(Arena& pool, const Retention& retention, const Clock& clock, Lease& lease,
           absl::Span<const FoundChunk> chunks, uint32_t request);

  // Once for each of the chunks. Empty unless the pool or the lease has it, and it is still live.
  Pin Take(size_t at, const ChunkId& id);
  // For a chunk that came from the promoter and not from Take.
  void RecordLoad(const Pin& pin) const { pool_.RecordLoad({&pin, 1}, request_); }
  void Clear() { pins_.clear(); }

  // When the first of the pinned chunks expires, on the cache's clock. Any thread may call this
  // one.
  absl::Time FindExpiry() const;
  // The time of day may jump, so the load passes a fresh FindExpiry on at each tick.
  void SetExpiry(absl::Time expiry) { expiry_ = expiry; }

 private:
  Arena& pool_;
  const Retention& retention_;
  const Clock& clock_;
  Lease& lease_;
  const absl::Span<const FoundChunk> chunks_;
  const uint32_t request_;
  const uint64_t ledger_changes_;
  Origin oldest_;
  std::vector<Pin> pins_;
  absl::Time expiry_ = absl::InfinitePast();
};

}  // namespace kvloft
