// A file in a drive's folder that vouches for its table: no record names pages that hold another
// chunk's bytes.
//
// Writes are not synced, so after a power loss a record may have outlived the reuse of its pages.
// Its chunk fails its checksum and is never served, but a purge must erase those bytes too, and can
// find them only by reading every chunk. The mark spares it that. It holds the id of the boot in
// which the drive is open, since the kernel loses no writes while it runs, or says that the drive
// was synced and closed. The calls wait for storage.
#pragma once

#include "absl/status/statusor.h"
#include "server/arena/format/arena_files.h"

namespace kvloft {

inline constexpr char kBootMarkName[] = "kvloft.boot";

// Removes the mark for good, and returns whether it vouched for the table.
absl::StatusOr<bool> TakeBootMark(const ArenaFiles& files);
// A failure of these two only costs a later purge its shortcut.
void MarkOpen(const ArenaFiles& files);
void SyncAndMarkClosed(const ArenaFiles& files);

}  // namespace kvloft
