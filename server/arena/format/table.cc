#include "server/arena/format/table.h"

#include <xxhash.h>

#include <bit>
#include <type_traits>

#include "common/file_io.h"
#include "common/status.h"

namespace kvloft {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::array<char, 8> kMagic = {'K', 'V', 'L', 'O', 'F', 'T', 'A', 'T'};

// Hashes all of the struct but its last word. The result is never 0, which marks an empty slot.
template <typename Stored>
uint64_t Check(const Stored& stored, uint64_t seed) {
  static_assert(std::has_unique_object_representations_v<Stored>);
  return XXH3_64bits_withSeed(&stored, sizeof stored - sizeof stored.check, seed) | 1;
}

}  // namespace

TableHeader TableHeader::ForVersion(uint32_t version) {
  TableHeader header{.magic = kMagic, .version = version};
  header.check = Check(header, 0);
  return header;
}

bool TableHeader::Intact() const { return magic == kMagic && check == Check(*this, 0); }

absl::InlinedVector<Record, 1> Record::Of(const Placement& placement) {
  absl::InlinedVector<Record, 1> records;
  uint32_t pages_before = 0;
  for (const Extent& extent : placement.extents) {
    Record record{.id = placement.chunk.id,
                  .checksum = placement.checksum,
                  .sequence = placement.sequence,
                  .first_page = extent.first_page,
                  .pages = extent.pages,
                  .pages_before = pages_before,
                  .size_bytes = placement.chunk.size_bytes,
                  .position = placement.chunk.position,
                  .origin = placement.chunk.origin};
    record.check = Check(record, kTableVersion);
    records.push_back(record);
    pages_before += extent.pages;
  }
  return records;
}

bool Record::Intact() const {
  return check == Check(*this, kTableVersion) && pages > 0 && size_bytes >= kMinChunkBytes &&
         size_bytes <= kMaxChunkBytes;
}

absl::Status WriteRecords(int table_fd, const Placement& placement) {
  const auto records = Record::Of(placement);
  for (size_t i = 0; i < records.size(); ++i) {
    KVLOFT_RETURN_IF_ERROR(
        WriteAt(table_fd, SlotOffset(placement.extents[i].slot), BytesOf(records[i])));
  }
  return absl::OkStatus();
}

absl::Status ClearRecord(int table_fd, uint32_t slot) {
  Record empty;
  return WriteAt(table_fd, SlotOffset(slot), BytesOf(empty));
}

}  // namespace kvloft
