// The stored form of an arena's table: a header, and then one record for each extent of each chunk.
// docs/internals/formats.md describes it. Any thread may call these functions.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "server/core/chunk.h"

namespace kvloft {

inline constexpr uint32_t kTableVersion = 1;

// Consecutive pages of the data file, and the table slot that records them.
struct Extent {
  uint64_t first_page = 0;
  uint32_t pages = 0;
  uint32_t slot = 0;
};

// All that the table says of one chunk.
struct Placement {
  ChunkInfo chunk;
  uint64_t checksum = 0;
  uint64_t sequence = 0;  // Grows with each chunk placed in the arena.
  absl::InlinedVector<Extent, 1> extents;
};

struct TableHeader {
  static TableHeader ForVersion(uint32_t version);
  bool Intact() const;

  std::array<char, 8> magic{};
  uint32_t version = 0;
  uint32_t unused = 0;
  uint64_t check = 0;
};

struct Record {
  // Returns one record for each of the placement's extents.
  static absl::InlinedVector<Record, 1> Of(const Placement& placement);
  bool empty() const { return check == 0; }
  bool Intact() const;

  ChunkId id;
  uint64_t checksum = 0;
  uint64_t sequence = 0;
  uint64_t first_page = 0;
  uint32_t pages = 0;
  uint32_t pages_before = 0;  // The chunk's pages in its earlier extents.
  uint32_t size_bytes = 0;
  uint32_t position = 0;
  Origin origin;
  uint64_t check = 0;
};

// The largest table is 2.7% of its arena: one record for each page.
static_assert(sizeof(Record) == 112 && sizeof(TableHeader) == 24);

constexpr uint64_t SlotOffset(uint64_t slot) { return kPageBytes + slot * sizeof(Record); }

absl::Status WriteRecords(int table_fd, const Placement& placement);
absl::Status ClearRecord(int table_fd, uint32_t slot);

}  // namespace kvloft
