// Two ways to make a range of a data file read as zeros. Both wait for storage.
#pragma once

#include "absl/status/status.h"
#include "server/arena/free_space.h"

namespace kvloft {

// Has the file system do it, where it can. The space stays set aside, but whoever has mapped the
// pages may be left with other ones.
absl::Status ZeroPages(int fd, PageRange range);
// Writes over the pages that are not zero, so it takes no new space and keeps every mapping.
absl::Status OverwritePages(int fd, PageRange range);

}  // namespace kvloft
