// Ways to turn a range of a data file into zeros. All wait for storage.
#pragma once

#include <functional>

#include "absl/status/status.h"
#include "server/arena/free_space.h"

namespace kvloft {

// Has the file system do it, where it can. The space stays set aside, but whoever has mapped the
// pages may be left with other ones.
absl::Status ZeroPages(int fd, PageRange range);
// Writes over the pages that are not zero, so it takes no new space and keeps every mapping.
absl::Status OverwritePages(int fd, PageRange range);

// Writes zeros over the blocks that the file system knows to hold data, and returns once the device
// has them. It must come before ZeroPages or a truncation, which only forget the blocks. Holes and
// unwritten extents cost nothing, so a range is overwritten once, and a tmpfs not at all. `go_on`
// is asked before each write, and ends it with Cancelled.
absl::Status OverwriteOnDevice(int fd, PageRange range,
                               const std::function<bool()>& go_on = nullptr);
// Asks btrfs not to copy this file's blocks on a write, or no overwrite would reach the old bytes.
// That works only while the file is empty.
void AskForWritesInPlace(int fd);

}  // namespace kvloft
