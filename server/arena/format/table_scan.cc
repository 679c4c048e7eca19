#include "server/arena/format/table_scan.h"

#include <algorithm>
#include <deque>
#include <optional>
#include <tuple>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "common/file_io.h"
#include "common/status.h"

namespace kvloft {
namespace {

constexpr uint64_t kRecordsPerRead = 8192;

// These keys are sorted in place of the records, which are far larger.
struct RecordKey {
  uint64_t sequence;
  uint32_t pages_before;
  uint32_t slot;
  uint64_t index;
};

struct IntactRecords {
  std::deque<Record> records;
  std::vector<RecordKey> keys;
};

absl::StatusOr<IntactRecords> ReadRecords(int table_fd, TableScan& scan) {
  IntactRecords intact;
  std::vector<Record> block;
  for (uint64_t first = 0; first < scan.slots; first += kRecordsPerRead) {
    block.resize(std::min(kRecordsPerRead, scan.slots - first));
    KVLOFT_RETURN_IF_ERROR(
        ReadAt(table_fd, SlotOffset(first),
               {reinterpret_cast<std::byte*>(block.data()), block.size() * sizeof(Record)}));
    auto slot = static_cast<uint32_t>(first);
    for (const Record& record : block) {
      if (record.Intact()) {
        intact.keys.push_back({record.sequence, record.pages_before, slot, intact.records.size()});
        intact.records.push_back(record);
      } else if (!record.empty()) {
        scan.corrupt_slots.push_back(slot);
      }
      ++slot;
    }
  }
  return intact;
}

// Returns the chunk that these records describe, or nothing if one of its records is missing.
std::optional<Placement> Assemble(absl::Span<const RecordKey> keys,
                                  const std::deque<Record>& records) {
  const Record& first = records[keys.front().index];
  Placement placement{.chunk = {first.id, first.size_bytes, first.position, first.origin},
                      .checksum = first.checksum,
                      .sequence = first.sequence};
  uint64_t pages = 0;
  for (const RecordKey& key : keys) {
    const Record& record = records[key.index];
    if (record.id != first.id || record.pages_before != pages) return std::nullopt;
    placement.extents.push_back({record.first_page, record.pages, key.slot});
    pages += record.pages;
  }
  if (pages != PagesFor(first.size_bytes)) return std::nullopt;
  return placement;
}

// Puts the latest chunk first. If two chunks have the same id, the later one wins.
void AssembleChunks(IntactRecords intact, TableScan& scan) {
  std::vector<RecordKey>& keys = intact.keys;
  std::ranges::sort(keys, [](const RecordKey& a, const RecordKey& b) {
    return std::tie(b.sequence, a.pages_before) < std::tie(a.sequence, b.pages_before);
  });
  absl::flat_hash_set<ChunkId> ids;
  ids.reserve(keys.size());
  scan.chunks.reserve(keys.size());
  for (size_t begin = 0, end = 0; begin < keys.size(); begin = end) {
    while (end < keys.size() && keys[end].sequence == keys[begin].sequence) ++end;
    const auto group = absl::MakeConstSpan(keys).subspan(begin, end - begin);
    std::optional<Placement> placement = Assemble(group, intact.records);
    if (placement && ids.insert(placement->chunk.id).second) {
      scan.chunks.push_back(*std::move(placement));
    } else {
      for (const RecordKey& key : group) scan.stale_slots.push_back(key.slot);
    }
  }
}

bool LieApartAndWithin(const std::vector<Placement>& chunks, uint64_t data_pages) {
  uint64_t end = 0;
  for (const PageRange& range : RangesOf(chunks)) {
    if (range.first < end || range.first > data_pages || range.count > data_pages - range.first) {
      return false;
    }
    end = range.end();
  }
  return true;
}

// Takes all of the chunk's extents, or none.
bool TakeSpace(const Placement& placement, FreeSpace& space) {
  for (size_t i = 0; i < placement.extents.size(); ++i) {
    if (space.Take({placement.extents[i].first_page, placement.extents[i].pages})) continue;
    while (i-- > 0) space.Free({placement.extents[i].first_page, placement.extents[i].pages});
    return false;
  }
  return true;
}

// If two chunks claim the same page, the later one wins.
void SortOutLostChunks(uint64_t data_pages, TableScan& scan) {
  if (LieApartAndWithin(scan.chunks, data_pages)) return;
  FreeSpace space(data_pages);
  for (Placement& placement : std::exchange(scan.chunks, {})) {
    (TakeSpace(placement, space) ? scan.chunks : scan.lost).push_back(std::move(placement));
  }
}

}  // namespace

std::vector<PageRange> RangesOf(const std::vector<Placement>& chunks) {
  std::vector<PageRange> ranges;
  ranges.reserve(chunks.size());
  for (const Placement& placement : chunks) {
    for (const Extent& extent : placement.extents) {
      ranges.push_back({extent.first_page, extent.pages});
    }
  }
  std::ranges::sort(ranges, {}, &PageRange::first);
  return ranges;
}

absl::StatusOr<bool> CheckTableHeader(int table_fd) {
  TableHeader header;
  absl::Status read = ReadAt(table_fd, 0, BytesOf(header));
  if (!read.ok() && !absl::IsDataLoss(read)) return read;
  if (!header.Intact()) return false;
  if (header.version == kTableVersion) return true;
  return InvalidArgument("its data has format version ", header.version,
                         " and this kvloft reads version ", kTableVersion,
                         "; upgrade kvloft, or choose another folder");
}

absl::StatusOr<TableScan> ScanTable(int table_fd, uint64_t data_bytes) {
  TableScan scan;
  KVLOFT_ASSIGN_OR_RETURN(scan.header_intact, CheckTableHeader(table_fd));
  KVLOFT_ASSIGN_OR_RETURN(const uint64_t table_bytes, FileSize(table_fd));
  scan.slots = std::min<uint64_t>(
      (std::max(table_bytes, SlotOffset(0)) - SlotOffset(0)) / sizeof(Record), UINT32_MAX);
  scan.torn = table_bytes != SlotOffset(scan.slots);
  KVLOFT_ASSIGN_OR_RETURN(IntactRecords intact, ReadRecords(table_fd, scan));
  AssembleChunks(std::move(intact), scan);
  SortOutLostChunks(data_bytes / kPageBytes, scan);
  return scan;
}

}  // namespace kvloft
