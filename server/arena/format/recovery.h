// Turns whatever an earlier process left in an arena's files into a consistent arena.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "server/arena/format/arena_files.h"
#include "server/arena/format/table.h"
#include "server/core/place.h"

namespace kvloft {

struct Recovered {
  // The first to evict comes first. None overlap, and no id comes twice. Their bytes are unread.
  std::vector<Placement> chunks;
  uint64_t damaged = 0;
  // The folder as a place, with its ledger and exactly one id.
  PlaceReport place = {.ids = {0}, .purges = std::make_shared<PurgeLedger>()};
};

// Clears the records that it leaves out, and sets the data file to `capacity_pages`. If that is
// less than before, it keeps the heads that fit and moves them in from beyond the new end. Files of
// another format version are refused and left untouched. Read-only files are taken as they are.
absl::StatusOr<Recovered> Recover(const ArenaFiles& files, uint64_t capacity_pages);

}  // namespace kvloft
