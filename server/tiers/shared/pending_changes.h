// What this daemon has yet to tell the others through the journal, and the deletions that it must
// remember and pass on. It knows packs only by their ids. The catalog calls it under its own lock.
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
  struct Untold {
    absl::flat_hash_set<FileId> changed;  // Reserved, completed or deleted.
    absl::flat_hash_set<FileId> used;
  };

  void NoteUse(FileId id);
  void NoteChange(FileId id);
  void NoteDeletion(FileId id);
  // Says nothing of the pack after all.
  void Withdraw(FileId id);
  bool HasChanges() const { return !untold_.changed.empty(); }
  bool HasChange(FileId id) const { return untold_.changed.contains(id); }

  // What is taken counts as told, unless it is given back.
  Untold Take();
  void GiveBack(const Changes& changes);

  // Of another daemon. One from a snapshot is heeded, but not passed on again.
  void LearnDeletion(FileId id, bool from_snapshot);
  bool IsDeleted(FileId id) const { return deletions_.contains(id); }
  std::vector<FileId> DeletionsForSnapshot() const;
  // Deletions are remembered until late news of their packs can no longer come.
  void NoteSnapshot();

 private:
  Untold untold_;
  absl::flat_hash_map<FileId, uint32_t> deletions_;  // With the number of snapshots since.
};

}  // namespace kvloft
