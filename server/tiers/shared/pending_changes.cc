#include "server/tiers/shared/pending_changes.h"

#include <utility>

namespace kvloft {
namespace {

// A tombstone of this age is still honoured, but is no longer written into snapshots.
constexpr uint32_t kMaxTombstoneAge = 2;

}  // namespace

void PendingChanges::RecordUse(FileId id) {
  if (!HasChange(id)) unpublished_.used.insert(id);
}

void PendingChanges::RecordChange(FileId id) {
  unpublished_.used.erase(id);
  unpublished_.changed.insert(id);
}

void PendingChanges::RecordDeletion(FileId id) {
  tombstones_[id] = 0;
  RecordChange(id);
}

void PendingChanges::Withdraw(FileId id) {
  unpublished_.used.erase(id);
  unpublished_.changed.erase(id);
}

PendingChanges::Unpublished PendingChanges::Take() { return std::exchange(unpublished_, {}); }

void PendingChanges::Requeue(const Changes& changes) {
  for (const auto& record : changes.used) RecordUse(record.pack);
  for (const auto& record : changes.reserved) RecordChange(record.name.id);
  for (const auto& record : changes.added) RecordChange(record.contents->name.id);
  for (const FileId id : changes.deleted) RecordChange(id);
}

void PendingChanges::LearnDeletion(FileId id, bool from_snapshot) {
  tombstones_.emplace(id, from_snapshot ? kMaxTombstoneAge : 0);
}

std::vector<FileId> PendingChanges::DeletionsForSnapshot() const {
  std::vector<FileId> ids;
  for (const auto& [id, age] : tombstones_) {
    if (age < kMaxTombstoneAge) ids.push_back(id);
  }
  return ids;
}

void PendingChanges::AgeTombstones() {
  for (auto next = tombstones_.begin(); next != tombstones_.end();) {
    const auto deletion = next++;
    if (++deletion->second > kMaxTombstoneAge) tombstones_.erase(deletion);
  }
}

}  // namespace kvloft
