// Tries whether a drive takes a write and gives it back. It waits for storage.
#pragma once

#include "absl/status/status.h"
#include "server/arena/format/arena_files.h"

namespace kvloft {

// Uses a file that has no name for longer than a moment. ResourceExhausted if the drive is full.
absl::Status WriteAndReadBack(const ArenaFiles& files);

}  // namespace kvloft
