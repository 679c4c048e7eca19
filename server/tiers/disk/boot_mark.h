// The boot mark is a file in a drive's folder that works like a file system's clean flag. It
// certifies that no record in the table names pages that hold another chunk's bytes. Any thread may
// make these calls, which wait for storage.
//
// Writes are not synced, so after a power loss a record may have outlived the reuse of its pages.
// Its chunk fails its checksum and is never served. But a purge must erase those bytes too, and
// without the mark it can find them only by reading every chunk.
//
// The mark either says that the drive was synced and closed, or holds the id of the boot in which
// the drive was opened. The latter is valid until the next boot, since a running kernel loses no
// writes, even if the daemon crashes.
#pragma once

#include "absl/status/statusor.h"
#include "server/arena/format/arena_files.h"

namespace kvloft {

inline constexpr char kBootMarkName[] = "kvloft.boot";

// Removes the mark, and returns whether it was valid.
absl::StatusOr<bool> TakeBootMark(const ArenaFiles& files);
// These two write the mark. They ignore errors, since a missing mark only makes a later purge
// slower.
void MarkOpen(const ArenaFiles& files);
void SyncAndMarkClosed(const ArenaFiles& files);

}  // namespace kvloft
