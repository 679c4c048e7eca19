// What came of reading a chunk from a secondary tier, or from the pool.
#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "server/cache/tiering/hierarchy.h"

namespace kvloft {

// Nothing if `pages` hold the chunk. Otherwise why not: kEvicted if the tier lacks it, kDamaged,
// kIoError, or kTierDown, after which the read may yet land in the pages. It counts the read, and
// sees to it that a bad copy is replaced. On a thread that may checksum, with no lock held.
std::optional<Miss> JudgeRead(Hierarchy& hierarchy, Level level, const ChunkInfo& chunk,
                              absl::Span<const Bytes> pages,
                              const absl::StatusOr<ReadResult>& label);

// For a sealed chunk of the pool whose bytes have failed their checksum. It is dropped and counted
// once, however many readers find that, and the patrol then logs it and has it replaced.
void DropDamaged(Hierarchy& hierarchy, const Pin& pin);

}  // namespace kvloft
