// What came of reading a chunk from a secondary tier.
#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "server/cache/hierarchy.h"

namespace kvloft {

// Nothing if `pages` hold the chunk. Otherwise why not: kEvicted if the tier lacks it, kDamaged,
// kIoError, or kTierDown, after which the read may yet land in the pages. It counts the read, and
// sees to it that a bad copy is replaced. On a thread that may checksum, with no lock held.
std::optional<Miss> JudgeRead(Hierarchy& hierarchy, Level level, const ChunkInfo& chunk,
                              absl::Span<const Bytes> pages, const absl::StatusOr<Label>& label);

}  // namespace kvloft
