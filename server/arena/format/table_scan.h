// Reads an arena's table and classifies its records, for recovery and for `kvloft fsck`. It changes
// nothing, and the calls block.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "server/arena/format/table.h"
#include "server/arena/free_space.h"

namespace kvloft {

struct TableScan {
  bool header_intact = false;
  // The file ends within a record.
  bool torn = false;
  uint64_t slots = 0;
  // The latest comes first. No two overlap or share an id. Their bytes have not been verified.
  std::vector<Placement> chunks;
  // Chunks whose pages lie beyond the data file, or belong to a later chunk.
  std::vector<Placement> lost;
  // Records that fail their own checksum.
  std::vector<uint32_t> corrupt_slots;
  // Leftovers of a crash, which are not damage: some of a chunk's records, or those of an older
  // copy.
  std::vector<uint32_t> stale_slots;
};

// Returns the extents of all these chunks, sorted by page.
std::vector<PageRange> RangesOf(const std::vector<Placement>& chunks);

// Returns false if the header is damaged. Fails with InvalidArgument if the table has another
// format version.
absl::StatusOr<bool> CheckTableHeader(int table_fd);

// Fails as CheckTableHeader does. `data_bytes` is the size of the data file.
absl::StatusOr<TableScan> ScanTable(int table_fd, uint64_t data_bytes);

}  // namespace kvloft
