// Ways to zero a range of a data file. Any thread may call them, and all block on storage.
#pragma once

#include <functional>

#include "absl/status/status.h"
#include "server/arena/free_space.h"

namespace kvloft {

// Zeroes the range with fallocate, or else with OverwritePages. The space stays reserved, but the
// file may get new pages, so a process that has mapped the old ones may be left with those.
absl::Status ZeroPages(int fd, PageRange range);
// Overwrites only the pages that are not zero already, so it allocates no space and every mapping
// stays valid.
absl::Status OverwritePages(int fd, PageRange range);

// Writes zeros over the blocks that hold data, and returns once the device has them. Call it before
// ZeroPages or a truncation, which only unmap the blocks and leave their bytes on the device. It
// skips holes and unwritten extents, so a range is overwritten only once, and it does nothing on a
// tmpfs. If `should_continue` returns false before a write, it fails with Cancelled.
absl::Status OverwriteOnDevice(int fd, PageRange range,
                               const std::function<bool()>& should_continue = nullptr);
// Turns off btrfs's copy-on-write for this file, because otherwise no overwrite would reach the old
// bytes. That works only while the file is empty.
void AskForWritesInPlace(int fd);

}  // namespace kvloft
