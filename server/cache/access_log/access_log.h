// The latest lookups and stores, in memory and in their stored form (log_format.h). LogWriters copy
// it to files, from which the next start replays it. It does no I/O. Any thread may call it, also
// with a lock held, except for the calls that say otherwise.
//
// Each tenant appends to a segment of its own. When all slots are taken, the tenant that has the
// most segments loses its oldest, so one tenant's flood does not push out another's accesses.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "common/mutex.h"
#include "server/cache/access_log/log_format.h"
#include "server/cache/model/chain.h"
#include "server/cache/model/hit.h"

namespace kvloft {

class AccessLog {
 public:
  // The log holds no more than this, in the units of ReplayCost, which bounds a start's delay.
  static constexpr uint64_t kMaxReplayCost = uint64_t{3} << 20;

  // How much of a slot's segment one file has.
  struct Cursor {
    uint64_t revision = 0;
    size_t size_bytes = 0;
  };
  struct SlotChange {
    size_t offset_bytes = 0;  // In the slot.
    std::string bytes;
  };

  // `tenants` is how many may use it. Each is sure of a few segments.
  AccessLog(uint64_t capacity_bytes, size_t tenants);

  // Of a chain that is too long for a segment, these record the head.
  void AddLookup(const Chain& chain, uint32_t start, const Hit& hit, uint64_t session = 0,
                 uint64_t engine_bytes = 0);
  // `has` tells whether the store brings the chunk that has this index in the chain.
  void AddStore(const Chain& chain, uint32_t start, uint32_t end,
                absl::FunctionRef<bool(size_t)> has);
  void AddEnding(const Chain& chain, uint8_t ending);
  void SetAllowances(const Allowances& allowances);
  // Removes the accesses of the namespaces for which `purged` is true. Call it with no lock held.
  void Forget(absl::FunctionRef<bool(const Origin&)> purged);

  // The rest is for the writers.

  LogHeader header() const;
  // Tells for each slot whether it is among the latest, which take at most this much of a file.
  std::vector<bool> SlotsWithin(uint64_t size_bytes) const;
  // Returns what the file lacks of the slot, and advances the cursor. Where the slot has a new
  // segment, zeros cover the rest of the former one. Unless it `may_grow`, the file gets only as
  // much of the segment as it has space for already.
  SlotChange ChangeSince(size_t slot, Cursor& cursor, bool may_grow) const;
  // It rises with every change, and with Wake.
  uint64_t version() const;
  void Wake();
  // Returns once the version is another, or after `timeout`, or sooner. Call it with no lock held.
  void AwaitChange(uint64_t version, absl::Duration timeout);

 private:
  struct Slot {
    NameTag tenant = 0;
    uint64_t opened = 0;    // The number of its first access, or 0 while the slot is free.
    uint64_t revision = 0;  // It rises whenever the segment changes other than by growing.
    LogSegment segment;
  };

  LoggedAccess Describe(LoggedAccess::Kind kind, const Chain& chain, uint32_t start,
                        uint32_t end) const;
  void Append(LoggedAccess& access);
  Slot& TakeSlot(NameTag tenant) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Remove(size_t slot, const std::vector<Origin>& purged);
  void Changed() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const size_t slot_count_;
  const SegmentLimits limits_;

  mutable Mutex mutex_;
  CondVar changed_;
  std::vector<Slot> slots_ ABSL_GUARDED_BY(mutex_);
  std::map<NameTag, Slot*> open_ ABSL_GUARDED_BY(mutex_);  // Where each tenant appends.
  Allowances allowances_ ABSL_GUARDED_BY(mutex_);
  uint64_t last_number_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t version_ ABSL_GUARDED_BY(mutex_) = 1;
};

}  // namespace kvloft
