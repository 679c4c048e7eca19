// An arena's table, as any crash or damage may leave it. Recovery must make a consistent arena.

#include "server/arena/format/table.h"

#include <xxhash.h>

#include <cstddef>
#include <set>

#include "common/file_io.h"
#include "server/arena/arena.h"
#include "server/arena/format/recovery.h"
#include "tests/fuzz/target.h"

namespace kvloft::fuzz {
namespace {

constexpr uint64_t kMaxPages = 32;
// Stands for a record's right check, which no fuzzer could guess.
constexpr uint64_t kRightCheck = 1;

// The records follow.
struct Start {
  uint32_t data_pages;
  uint32_t capacity_pages;
  TableHeader header;
};

std::string TableOf(const Start& start, absl::string_view records) {
  std::string table = Packed(start.header);
  if (!records.empty()) table.resize(SlotOffset(0));
  while (records.size() >= sizeof(Record)) {
    auto record = Take<Record>(records);
    if (record.check == kRightCheck) {
      record.check = XXH3_64bits_withSeed(&record, offsetof(Record, check), kTableVersion) | 1;
    }
    table += Packed(record);
  }
  return table.append(records.data(), records.size());
}

// Each page of the data begins with its number.
void Fill(const ArenaFiles& files, uint64_t data_pages, const std::string& table) {
  RequireOk(Resize(files.table.get(), table.size()), "the table can be made");
  RequireOk(WriteAt(files.table.get(), 0,
                    {reinterpret_cast<const std::byte*>(table.data()), table.size()}),
            "the table can be written");
  RequireOk(Resize(files.data.get(), data_pages * kPageBytes), "the data can be made");
  for (uint64_t page = 0; page < data_pages; ++page) {
    RequireOk(WriteAt(files.data.get(), page * kPageBytes, BytesOf(page)),
              "the data can be written");
  }
}

std::string TableIn(const ArenaFiles& files) {
  std::string table(Required(FileSize(files.table.get()), "the table has a size"), '\0');
  RequireOk(
      ReadAt(files.table.get(), 0, {reinterpret_cast<std::byte*>(table.data()), table.size()}),
      "the table can be read");
  return table;
}

// Whether an intact record said that this page of the chunk lay in `former_page`.
bool WasRecorded(absl::string_view table, const Placement& placement, uint64_t page_of_chunk,
                 uint64_t former_page) {
  for (table.remove_prefix(SlotOffset(0)); table.size() >= sizeof(Record);) {
    const auto record = Take<Record>(table);
    const uint64_t into = page_of_chunk - record.pages_before;
    if (record.Intact() && record.id == placement.chunk.id &&
        record.sequence == placement.sequence && into < record.pages &&
        record.first_page + into == former_page) {
      return true;
    }
  }
  return false;
}

void CheckChunks(const Recovered& recovered, const ArenaFiles& files, uint64_t capacity_pages,
                 const std::string& former_table) {
  std::set<std::string> ids;
  std::set<uint64_t> pages;
  std::set<uint32_t> slots;
  for (const Placement& placement : recovered.chunks) {
    Require(ids.insert(Packed(placement.chunk.id)).second, "no id comes twice");
    uint64_t page_of_chunk = 0;
    for (const Extent& extent : placement.extents) {
      Require(slots.insert(extent.slot).second, "no slot comes twice");
      Require(extent.pages > 0, "no extent is empty");
      for (uint64_t i = 0; i < extent.pages; ++i) {
        const uint64_t page = extent.first_page + i;
        Require(page < capacity_pages, "a chunk lies inside the arena");
        Require(pages.insert(page).second, "no two chunks share a page");
        uint64_t former_page = 0;
        RequireOk(ReadAt(files.data.get(), page * kPageBytes, BytesOf(former_page)),
                  "a chunk can be read");
        Require(WasRecorded(former_table, placement, page_of_chunk++, former_page),
                "a chunk has the bytes that its records named");
      }
    }
    Require(page_of_chunk == PagesFor(placement.chunk.size_bytes), "a chunk is whole");
  }
}

std::set<std::string> RecordsOf(const Recovered& recovered) {
  std::set<std::string> records;
  for (const Placement& placement : recovered.chunks) {
    for (const Record& record : Record::Of(placement)) records.insert(Packed(record));
  }
  return records;
}

void CheckArena(Recovered recovered, uint64_t capacity_pages) {
  Arena arena(capacity_pages, std::move(recovered), [](uint32_t /*slot*/) {});
  const Pin all =
      arena.Allocate({.size_bytes = static_cast<uint32_t>(capacity_pages * kPageBytes)});
  Require(all && arena.Usage().chunks == 0, "every recovered chunk can be evicted");
}

bool Run(absl::string_view input) {
  static const ArenaFiles files =
      Required(ArenaFiles::Open(ScratchFolder() + "/table"), "the files open");
  const auto start = Take<Start>(input);
  const uint64_t data_pages = start.data_pages % kMaxPages;
  const uint64_t capacity_pages = std::max<uint64_t>(start.capacity_pages % kMaxPages, 1);
  const std::string table = TableOf(start, input);
  Fill(files, data_pages, table);

  absl::StatusOr<Recovered> recovered = Recover(files, capacity_pages);
  if (!recovered.ok()) {
    Require(absl::IsInvalidArgument(recovered.status()), "only foreign files are refused",
            recovered.status().message());
    Require(TableIn(files) == table && *FileSize(files.data.get()) == data_pages * kPageBytes,
            "refused files are left untouched");
    return false;
  }
  CheckChunks(*recovered, files, capacity_pages, table);
  const Recovered again = Required(Recover(files, capacity_pages), "a mended table is accepted");
  Require(again.damaged == 0, "damage is mended at once");
  Require(RecordsOf(again) == RecordsOf(*recovered), "a second recovery finds the same");
  const bool intact = recovered->damaged == 0;
  CheckArena(*std::move(recovered), capacity_pages);
  return intact;
}

std::string RecordsFor(char key, uint32_t size_bytes, const std::vector<Extent>& extents) {
  Placement placement{.chunk = {.id = {.key = {{key}}}, .size_bytes = size_bytes},
                      .sequence = static_cast<uint64_t>(key),
                      .extents = {extents.begin(), extents.end()}};
  std::string records;
  for (Record& record : Record::Of(placement)) {
    record.check = kRightCheck;
    records += Packed(record);
  }
  return records;
}

std::vector<std::string> Seeds() {
  const TableHeader header = TableHeader::ForVersion(kTableVersion);
  const std::string records = RecordsFor(1, 4096, {{7, 1}}) + Packed(Record{}) +
                              RecordsFor(2, 13000, {{8, 3}, {2, 1}}) +
                              RecordsFor(3, 8192, {{4, 2}});
  return {Packed(Start{12, 12, header}) + records, Packed(Start{12, 20, header}) + records,
          Packed(Start{12, 6, header}) + records};
}

const bool registered = Register({"table", Run, Seeds});

}  // namespace
}  // namespace kvloft::fuzz
