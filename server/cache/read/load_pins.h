// Gives one load the pool's chunks. It pins those that the lease has pinned all at once, which
// takes no further room, so that the load goes from its first batch to its last without the pool's
// lock. Not thread-safe.
#pragma once

#include <cstdint>
#include <vector>

#include "server/cache/read/lease.h"

namespace kvloft {

class LoadPins {
 public:
  // `chunks` are some of the lease's. `request` is that of Arena::NoteLoad.
  LoadPins(Hierarchy& hierarchy, const Lease& lease, absl::Span<const FoundChunk> chunks,
           uint32_t request);

  // Once for each of the chunks. Empty unless the pool has it, and it is still live.
  Pin Take(size_t at, const ChunkId& id);
  // For a chunk that has come another way.
  void NoteLoad(const Pin& pin) const { hierarchy_.pool.arena().NoteLoad({&pin, 1}, request_); }
  void Clear() { pins_.clear(); }

  // When the first of the pinned chunks expires, on the cache's clock. Any thread may call this
  // one.
  absl::Time FindExpiry() const;
  // The time of day may jump, so the owner passes that on now and then.
  void SetExpiry(absl::Time expiry) { expiry_ = expiry; }

 private:
  Hierarchy& hierarchy_;
  const uint32_t request_;
  const uint64_t ledger_changes_;
  Origin oldest_;
  std::vector<Pin> pins_;
  absl::Time expiry_ = absl::InfinitePast();
};

}  // namespace kvloft
