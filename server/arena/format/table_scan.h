// Reads an arena's table and says what it holds. It changes nothing.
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
  // The latest first. None overlap, and no id comes twice. Their bytes are unread.
  std::vector<Placement> chunks;
  // Chunks whose pages lie beyond the data file, or belong to a later chunk.
  std::vector<Placement> lost;
  // Records that fail their own check.
  std::vector<uint32_t> corrupt_slots;
  // What a crash may leave, which is no damage: part of a chunk's records, or an older copy.
  std::vector<uint32_t> stale_slots;
};

// All of their extents, from the lowest page up.
std::vector<PageRange> RangesOf(const std::vector<Placement>& chunks);

// InvalidArgument if the table has another format version. False if its header is damaged.
absl::StatusOr<bool> CheckTableHeader(int table_fd);

// Fails as CheckTableHeader does. `data_bytes` is the size of the data file.
absl::StatusOr<TableScan> ScanTable(int table_fd, uint64_t data_bytes);

}  // namespace kvloft
