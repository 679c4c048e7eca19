#include "server/tiers/shared/pending_changes.h"

#include <utility>

namespace kvloft {
namespace {

// A deletion of this age is still heeded, but no longer passed on.
constexpr uint32_t kLastAge = 2;

}  // namespace

void PendingChanges::NoteUse(FileId id) {
  if (!HasChange(id)) untold_.used.insert(id);
}

void PendingChanges::NoteChange(FileId id) {
  untold_.used.erase(id);
  untold_.changed.insert(id);
}

void PendingChanges::NoteDeletion(FileId id) {
  deletions_[id] = 0;
  NoteChange(id);
}

void PendingChanges::Withdraw(FileId id) {
  untold_.used.erase(id);
  untold_.changed.erase(id);
}

PendingChanges::Untold PendingChanges::Take() { return std::exchange(untold_, {}); }

void PendingChanges::GiveBack(const Changes& changes) {
  for (const auto& record : changes.used) NoteUse(record.pack);
  for (const auto& record : changes.reserved) NoteChange(record.name.id);
  for (const auto& record : changes.added) NoteChange(record.contents->name.id);
  for (const FileId id : changes.deleted) NoteChange(id);
}

void PendingChanges::LearnDeletion(FileId id, bool from_snapshot) {
  deletions_.emplace(id, from_snapshot ? kLastAge : 0);
}

std::vector<FileId> PendingChanges::DeletionsForSnapshot() const {
  std::vector<FileId> ids;
  for (const auto& [id, age] : deletions_) {
    if (age < kLastAge) ids.push_back(id);
  }
  return ids;
}

void PendingChanges::NoteSnapshot() {
  for (auto next = deletions_.begin(); next != deletions_.end();) {
    const auto deletion = next++;
    if (++deletion->second > kLastAge) deletions_.erase(deletion);
  }
}

}  // namespace kvloft
