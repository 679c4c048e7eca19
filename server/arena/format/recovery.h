// Crash recovery: turns whatever an earlier process left in an arena's files into a consistent
// state for a new Arena. It blocks, and runs before anything else uses the files.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "server/arena/format/arena_files.h"
#include "server/arena/format/table.h"
#include "server/core/place.h"

namespace kvloft {

struct Recovered {
  // In eviction order. No two overlap or share an id. Their bytes have not been verified.
  std::vector<Placement> chunks;
  uint64_t damaged = 0;
  // The folder as a place, with its ledger and exactly one id.
  PlaceReport place = {.ids = {0}, .purges = std::make_shared<PurgeLedger>()};
};

// Clears the records that it rejects, and resizes the data file to `capacity_pages`. If the file
// shrinks, the chain heads that fit are retained, and are moved in from beyond the new end. Files
// of another format version are refused and left untouched. Read-only files are not changed.
absl::StatusOr<Recovered> Recover(const ArenaFiles& files, uint64_t capacity_pages);

}  // namespace kvloft
