// The changes that this daemon has yet to publish in the journal, and the tombstones of deleted
// packs. A tombstone stops a late record from bringing its pack back. Packs are known here only by
// id. Not thread-safe: the catalog calls it under its own lock.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "server/tiers/shared/format.h"

namespace kvloft {

class PendingChanges {
 public:
  // No pack is in both.
  struct Unpublished {
    absl::flat_hash_set<FileId> changed;  // Reserved, completed or deleted.
    absl::flat_hash_set<FileId> used;
  };

  void RecordUse(FileId id);
  void RecordChange(FileId id);
  void RecordDeletion(FileId id);
  // Drops whatever is unpublished about the pack.
  void Withdraw(FileId id);
  bool HasChanges() const { return !unpublished_.changed.empty(); }
  bool HasChange(FileId id) const { return unpublished_.changed.contains(id); }

  // What Take returns counts as published, unless it is passed to Requeue.
  Unpublished Take();
  void Requeue(const Changes& changes);

  // Adds a tombstone for another daemon's deletion. One that comes from a snapshot is honoured, but
  // is not repeated in this daemon's snapshots.
  void LearnDeletion(FileId id, bool from_snapshot);
  bool IsDeleted(FileId id) const { return tombstones_.contains(id); }
  std::vector<FileId> DeletionsForSnapshot() const;
  // Call this for each snapshot. A tombstone expires after a few of them, when no late record of
  // its pack can arrive any more.
  void AgeTombstones();

 private:
  Unpublished unpublished_;
  absl::flat_hash_map<FileId, uint32_t> tombstones_;  // The value is its age in snapshots.
};

}  // namespace kvloft
