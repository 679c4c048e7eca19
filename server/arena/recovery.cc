#include "server/arena/recovery.h"

#include <unistd.h>

#include <algorithm>
#include <tuple>

#include "absl/container/flat_hash_set.h"
#include "common/file_io.h"
#include "common/log.h"
#include "common/status.h"
#include "server/arena/free_space.h"
#include "server/arena/purge_file.h"

namespace kvloft {
namespace {

constexpr uint64_t kRecordsPerRead = 8192;
constexpr uint64_t kPagesPerMove = 1024;

struct SlottedRecord {
  Record record;
  uint32_t slot;
};

// The chunk that these records describe, in order, or nothing if one of them is missing.
std::optional<Placement> Assemble(absl::Span<const SlottedRecord> records) {
  const Record& first = records.front().record;
  Placement placement{.chunk = {first.id, first.size_bytes, first.position, first.origin},
                      .checksum = first.checksum,
                      .sequence = first.sequence};
  uint64_t pages = 0;
  for (const auto& [record, slot] : records) {
    if (record.id != first.id || record.pages_before != pages) return std::nullopt;
    placement.extents.push_back({record.first_page, record.pages, slot});
    pages += record.pages;
  }
  if (pages != PagesFor(first.size_bytes)) return std::nullopt;
  return placement;
}

// All of the chunk's extents, or none.
bool TakeSpace(const Placement& placement, FreeSpace& space) {
  for (size_t i = 0; i < placement.extents.size(); ++i) {
    if (space.Take({placement.extents[i].first_page, placement.extents[i].pages})) continue;
    while (i-- > 0) space.Free({placement.extents[i].first_page, placement.extents[i].pages});
    return false;
  }
  return true;
}

class Recovery {
 public:
  Recovery(const ArenaFiles& files, uint64_t capacity_pages)
      : files_(files), capacity_pages_(capacity_pages) {}

  absl::StatusOr<Recovered> Run() {
    KVLOFT_ASSIGN_OR_RETURN(const uint64_t data_bytes, FileSize(files_.data.get()));
    absl::StatusOr<PurgeLedger> purges = ReadPurges(files_);
    if (!purges.ok() && !absl::IsDataLoss(purges.status())) return purges.status();
    KVLOFT_RETURN_IF_ERROR(CheckHeader(data_bytes));
    if (!purges.ok()) return StartAfresh();
    recovered_.purges = *std::move(purges);
    KVLOFT_ASSIGN_OR_RETURN(std::vector<SlottedRecord> records, Scan());
    KVLOFT_RETURN_IF_ERROR(Adopt(std::move(records), data_bytes / kPageBytes));
    // The order of use is lost with the process. Depth keeps what matters most: tails go first.
    std::ranges::sort(recovered_.chunks, [](const Placement& a, const Placement& b) {
      return std::tie(b.chunk.position, a.sequence) < std::tie(a.chunk.position, b.sequence);
    });
    if (data_bytes > capacity_pages_ * kPageBytes) KVLOFT_RETURN_IF_ERROR(Shrink());
    KVLOFT_RETURN_IF_ERROR(Resize(files_.data.get(), capacity_pages_ * kPageBytes));
    return std::move(recovered_);
  }

 private:
  // Without its purges, any of the chunks may be one that must not be served or kept.
  absl::StatusOr<Recovered> StartAfresh() {
    LogWarning(files_.folder, ": ", kPurgeFileName, " is damaged, so all chunks are erased");
    KVLOFT_RETURN_IF_ERROR(Resize(files_.table.get(), SlotOffset(0)));
    KVLOFT_RETURN_IF_ERROR(Resize(files_.data.get(), 0));
    KVLOFT_RETURN_IF_ERROR(Resize(files_.data.get(), capacity_pages_ * kPageBytes));
    if (fsync(files_.table.get()) != 0 || fsync(files_.data.get()) != 0) {
      return ErrnoError("cannot sync its files");
    }
    KVLOFT_RETURN_IF_ERROR(WritePurges(files_, PurgeLedger()));
    return Recovered{.damaged = recovered_.damaged + 1};
  }

  // Records check themselves, so a damaged header or a torn end is counted and mended.
  absl::Status CheckHeader(uint64_t data_bytes) {
    KVLOFT_ASSIGN_OR_RETURN(const uint64_t table_bytes, FileSize(files_.table.get()));
    TableHeader header;
    if (table_bytes >= sizeof header) {
      KVLOFT_RETURN_IF_ERROR(ReadAt(files_.table.get(), 0, BytesOf(header)));
    }
    if (header.Intact() && header.version != kTableVersion) {
      return InvalidArgument("its data has format version ", header.version,
                             " and this kvloft reads version ", kTableVersion,
                             "; upgrade kvloft, or choose another folder");
    }
    slots_ = (std::max(table_bytes, SlotOffset(0)) - SlotOffset(0)) / sizeof(Record);
    slots_ = std::min<uint64_t>(slots_, UINT32_MAX);
    if (header.Intact() && table_bytes == SlotOffset(slots_)) return absl::OkStatus();
    if (data_bytes > 0) ++recovered_.damaged;
    KVLOFT_RETURN_IF_ERROR(Resize(files_.table.get(), SlotOffset(slots_)));
    return WriteAt(files_.table.get(), 0, BytesOf(TableHeader::ForVersion(kTableVersion)));
  }

  absl::StatusOr<std::vector<SlottedRecord>> Scan() {
    std::vector<SlottedRecord> records;
    std::vector<Record> block;
    for (uint64_t first = 0; first < slots_; first += kRecordsPerRead) {
      block.resize(std::min(kRecordsPerRead, slots_ - first));
      KVLOFT_RETURN_IF_ERROR(
          ReadAt(files_.table.get(), SlotOffset(first),
                 {reinterpret_cast<std::byte*>(block.data()), block.size() * sizeof(Record)}));
      auto slot = static_cast<uint32_t>(first);
      for (const Record& record : block) {
        if (record.Intact()) {
          records.push_back({record, slot});
        } else if (!record.empty()) {
          ++recovered_.damaged;
          KVLOFT_RETURN_IF_ERROR(ClearRecord(files_.table.get(), slot));
        }
        ++slot;
      }
    }
    return records;
  }

  // Of two chunks that claim one id or one page, the later is the true one.
  absl::Status Adopt(std::vector<SlottedRecord> records, uint64_t data_pages) {
    std::ranges::sort(records, [](const SlottedRecord& a, const SlottedRecord& b) {
      return std::tie(b.record.sequence, a.record.pages_before) <
             std::tie(a.record.sequence, b.record.pages_before);
    });
    FreeSpace space(data_pages);
    absl::flat_hash_set<ChunkId> ids(records.size());
    for (size_t begin = 0, end = 0; begin < records.size(); begin = end) {
      const uint64_t sequence = records[begin].record.sequence;
      while (end < records.size() && records[end].record.sequence == sequence) ++end;
      const auto group = absl::MakeConstSpan(records).subspan(begin, end - begin);
      // A crash between two records of a chunk is no damage. Bytes that are gone are.
      if (auto placement = Assemble(group); placement && ids.insert(placement->chunk.id).second) {
        if (TakeSpace(*placement, space)) {
          recovered_.chunks.push_back(*std::move(placement));
          continue;
        }
        ++recovered_.damaged;
      }
      for (const SlottedRecord& stale : group) {
        KVLOFT_RETURN_IF_ERROR(ClearRecord(files_.table.get(), stale.slot));
      }
    }
    return absl::OkStatus();
  }

  absl::Status Shrink() {
    std::vector<Placement>& chunks = recovered_.chunks;
    auto kept = chunks.end();
    for (uint64_t pages = 0; kept != chunks.begin(); --kept) {
      pages += PagesFor(std::prev(kept)->chunk.size_bytes);
      if (pages > capacity_pages_) break;
    }
    LogInfo(files_.folder, ": shrinking to ", FormatSize(capacity_pages_ * kPageBytes),
            ", keeping ", chunks.end() - kept, " of ", chunks.size(), " chunks");
    chunks.erase(chunks.begin(), kept);

    FreeSpace space(capacity_pages_);
    for (const Placement& placement : chunks) {
      for (const Extent& extent : placement.extents) {
        if (const PageRange inside = Inside(extent); inside.count > 0) space.Take(inside);
      }
    }
    // Until the table is rewritten, a crash leaves the kept chunks where their records say.
    uint32_t next_slot = 0;
    for (Placement& placement : chunks) KVLOFT_RETURN_IF_ERROR(MoveIn(placement, space, next_slot));
    KVLOFT_RETURN_IF_ERROR(Resize(files_.table.get(), SlotOffset(0)));
    for (const Placement& placement : chunks) {
      KVLOFT_RETURN_IF_ERROR(WriteRecords(files_.table.get(), placement));
    }
    return absl::OkStatus();
  }

  // The part of the extent that lies before the new end.
  PageRange Inside(const Extent& extent) const {
    const uint64_t room = capacity_pages_ - std::min(capacity_pages_, extent.first_page);
    return {extent.first_page, std::min<uint64_t>(extent.pages, room)};
  }

  absl::Status MoveIn(Placement& placement, FreeSpace& space, uint32_t& next_slot) {
    const auto add = [&](PageRange range) {
      placement.extents.push_back({range.first, static_cast<uint32_t>(range.count), next_slot++});
    };
    for (const Extent& extent : std::exchange(placement.extents, {})) {
      const PageRange inside = Inside(extent);
      if (inside.count > 0) add(inside);
      uint64_t from_page = inside.end();
      for (const PageRange& target : space.Allocate(extent.pages - inside.count)) {
        KVLOFT_RETURN_IF_ERROR(CopyPages(from_page, target));
        from_page += target.count;
        add(target);
      }
    }
    return absl::OkStatus();
  }

  absl::Status CopyPages(uint64_t from_page, PageRange target) {
    buffer_.resize(kPagesPerMove * kPageBytes);
    for (uint64_t done = 0; done < target.count; done += kPagesPerMove) {
      const Bytes bytes(buffer_.data(), std::min(kPagesPerMove, target.count - done) * kPageBytes);
      KVLOFT_RETURN_IF_ERROR(ReadAt(files_.data.get(), (from_page + done) * kPageBytes, bytes));
      KVLOFT_RETURN_IF_ERROR(WriteAt(files_.data.get(), (target.first + done) * kPageBytes, bytes));
    }
    return absl::OkStatus();
  }

  const ArenaFiles& files_;
  const uint64_t capacity_pages_;
  uint64_t slots_ = 0;
  Recovered recovered_;
  std::vector<std::byte> buffer_;
};

}  // namespace

absl::StatusOr<Recovered> Recover(const ArenaFiles& files, uint64_t capacity_pages) {
  absl::StatusOr<Recovered> recovered = Recovery(files, capacity_pages).Run();
  if (!recovered.ok()) return WithContext(files.folder, recovered.status());
  if (recovered->damaged > 0) {
    LogWarning(files.folder, ": left out ", recovered->damaged, " damaged entries");
  }
  return recovered;
}

}  // namespace kvloft
