#include "server/arena/format/recovery.h"

#include <unistd.h>

#include <algorithm>

#include "common/file_io.h"
#include "common/log.h"
#include "common/random_bits.h"
#include "common/status.h"
#include "server/arena/erase/zeroing.h"
#include "server/arena/format/purge_file.h"
#include "server/arena/format/table_scan.h"
#include "server/arena/free_space.h"

namespace kvloft {
namespace {

constexpr uint64_t kPagesPerMove = 1024;

// The table has no order of use, so the order of writing stands in for it until the access log is
// replayed. A store writes its chain head first, and each such run is reversed, so that its tail is
// evicted first.
std::vector<Placement> InOrderOfWriting(std::vector<Placement> latest_first) {
  std::ranges::reverse(latest_first);
  const auto ends_run = [](const Placement& earlier, const Placement& later) {
    return later.chunk.position < earlier.chunk.position ||
           later.chunk.origin.tenant != earlier.chunk.origin.tenant ||
           later.chunk.origin.name != earlier.chunk.origin.name ||
           // Only the chunks of different groups share a position.
           (later.chunk.position == earlier.chunk.position &&
            later.chunk.id.space == earlier.chunk.id.space);
  };
  for (auto begin = latest_first.begin(); begin != latest_first.end();) {
    auto end = std::adjacent_find(begin, latest_first.end(), ends_run);
    if (end != latest_first.end()) ++end;
    std::reverse(begin, end);
    begin = end;
  }
  return latest_first;
}

// Keeps the chunks that are nearest to their chains' heads and fit together, in the order given.
void KeepHeads(std::vector<Placement>& chunks, uint64_t capacity_pages) {
  // Sorting the placements themselves would take most of a restart.
  std::vector<uint64_t> order(chunks.size());
  for (uint64_t i = 0; i < order.size(); ++i) {
    order[i] = uint64_t{chunks[i].chunk.position} << 32 | (UINT32_MAX - i);
  }
  std::ranges::sort(order);
  uint64_t pages = 0;
  for (const uint64_t each : order) {
    Placement& placement = chunks[UINT32_MAX - (each & UINT32_MAX)];
    pages += PagesFor(placement.chunk.size_bytes);
    if (pages > capacity_pages) placement.extents.clear();
  }
  std::erase_if(chunks, [](const Placement& placement) { return placement.extents.empty(); });
}

class Recovery {
 public:
  Recovery(const ArenaFiles& files, uint64_t capacity_pages)
      : files_(files), capacity_pages_(capacity_pages) {}

  // `backup_ledger` is the copy of the folder's ledger in its list of places, or null.
  absl::StatusOr<Recovered> Run(const PurgeLedger* backup_ledger) {
    KVLOFT_ASSIGN_OR_RETURN(const uint64_t data_bytes, FileSize(files_.data.get()));
    absl::StatusOr<PurgeLedger> purges = ReadPurges(files_);
    if (!purges.ok() && !absl::IsDataLoss(purges.status())) return purges.status();
    KVLOFT_ASSIGN_OR_RETURN(TableScan scan, ScanTable(files_.table.get(), data_bytes));
    // Each record has its own checksum, so a damaged header or a torn end is only counted and
    // repaired.
    const bool frame_damaged = data_bytes > 0 && (!scan.header_intact || scan.torn);
    recovered_.damaged = scan.corrupt_slots.size() + scan.lost.size() + (frame_damaged ? 1 : 0);
    if (!files_.read_only) KVLOFT_RETURN_IF_ERROR(RepairTable(scan));
    if (!purges.ok() && backup_ledger != nullptr) {
      if (!files_.read_only) KVLOFT_RETURN_IF_ERROR(WritePurges(files_, *backup_ledger));
      purges = *backup_ledger;
      ++recovered_.damaged;
    }
    if (!purges.ok()) return files_.read_only ? Recovered{.damaged = 1} : EraseEverything();
    recovered_.place.purges = std::make_shared<PurgeLedger>(*std::move(purges));
    recovered_.chunks = InOrderOfWriting(std::move(scan.chunks));
    if (files_.read_only) return std::move(recovered_);
    if (data_bytes > capacity_pages_ * kPageBytes) KVLOFT_RETURN_IF_ERROR(Shrink());
    KVLOFT_RETURN_IF_ERROR(ResizeData(capacity_pages_));
    return std::move(recovered_);
  }

 private:
  // No later purge could reach the blocks that a truncation frees, so they are overwritten first.
  absl::Status ResizeData(uint64_t pages) {
    const int data = files_.data.get();
    KVLOFT_ASSIGN_OR_RETURN(const uint64_t size_bytes, FileSize(data));
    if (PagesFor(size_bytes) > pages) {
      KVLOFT_RETURN_IF_ERROR(OverwriteOnDevice(data, {pages, PagesFor(size_bytes) - pages}));
    }
    return Resize(data, pages * kPageBytes);
  }

  // Without the ledger, any of the chunks may be a purged one.
  absl::StatusOr<Recovered> EraseEverything() {
    LogWarning(files_.folder, ": ", kPurgeFileName, " is damaged, so all chunks are erased");
    KVLOFT_RETURN_IF_ERROR(Resize(files_.table.get(), SlotOffset(0)));
    KVLOFT_RETURN_IF_ERROR(ResizeData(0));
    KVLOFT_RETURN_IF_ERROR(Resize(files_.data.get(), capacity_pages_ * kPageBytes));
    if (fsync(files_.table.get()) != 0 || fsync(files_.data.get()) != 0) {
      return ErrnoError("cannot sync its files");
    }
    KVLOFT_RETURN_IF_ERROR(WritePurges(files_, PurgeLedger()));
    return Recovered{.damaged = recovered_.damaged + 1};
  }

  absl::Status RepairTable(const TableScan& scan) {
    const int table = files_.table.get();
    if (!scan.header_intact || scan.torn) {
      KVLOFT_RETURN_IF_ERROR(Resize(table, SlotOffset(scan.slots)));
      KVLOFT_RETURN_IF_ERROR(WriteAt(table, 0, BytesOf(TableHeader::ForVersion(kTableVersion))));
    }
    for (const std::vector<uint32_t>* slots : {&scan.corrupt_slots, &scan.stale_slots}) {
      for (const uint32_t slot : *slots) KVLOFT_RETURN_IF_ERROR(ClearRecord(table, slot));
    }
    for (const Placement& lost : scan.lost) {
      for (const Extent& extent : lost.extents) {
        KVLOFT_RETURN_IF_ERROR(ClearRecord(table, extent.slot));
      }
    }
    return absl::OkStatus();
  }

  absl::Status Shrink() {
    std::vector<Placement>& chunks = recovered_.chunks;
    const size_t found = chunks.size();
    KeepHeads(chunks, capacity_pages_);
    LogInfo(files_.folder, ": shrinking to ", FormatSize(capacity_pages_ * kPageBytes),
            ", keeping ", chunks.size(), " of ", found, " chunks");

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

  // Returns the part of the extent that lies before the file's new end.
  PageRange Inside(const Extent& extent) const {
    const uint64_t room = capacity_pages_ - std::min(capacity_pages_, extent.first_page);
    return {extent.first_page, std::min<uint64_t>(extent.pages, room)};
  }

  absl::Status MoveIn(Placement& placement, FreeSpace& space, uint32_t& next_slot) {
    const auto add = [&](PageRange range) {
      placement.extents.push_back({range.first, static_cast<uint32_t>(range.count), next_slot++});
    };
    const auto former = placement.extents;
    placement.extents.clear();
    for (const Extent& extent : former) {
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
  Recovered recovered_;
  std::vector<std::byte> buffer_;
};

void Identify(const ArenaFiles& files, std::optional<StoredPlaces> stored, Recovered& recovered) {
  PlaceReport& place = recovered.place;
  place.location = files.folder;
  place.reachable = true;
  place.volume = files.volume;
  if (stored) {
    place.ids = {stored->holder};
    place.places = std::make_shared<PlaceList>(std::move(stored->list));
    return;
  }
  place.ids = {files.read_only ? IdOfLocation(files.folder) : RandomBits()};
  const bool unused = recovered.chunks.empty() && place.purges->empty();
  place.history = unused ? PlaceReport::History::kNone : PlaceReport::History::kUnrecorded;
}

}  // namespace

absl::StatusOr<Recovered> Recover(const ArenaFiles& files, uint64_t capacity_pages) {
  absl::StatusOr<std::optional<StoredPlaces>> stored = ReadPlaces(files.folder);
  const bool list_is_damaged = absl::IsDataLoss(stored.status());
  if (list_is_damaged) {
    LogWarning(files.folder, ": ", kPlacesFileName, " is damaged, and will be written anew");
    stored = std::nullopt;
  }
  if (!stored.ok()) return WithContext(files.folder, stored.status());
  const Place* const own = *stored ? (*stored)->list.Find((*stored)->holder) : nullptr;
  absl::StatusOr<Recovered> recovered =
      Recovery(files, capacity_pages).Run(own != nullptr ? own->purges.get() : nullptr);
  if (!recovered.ok()) return WithContext(files.folder, recovered.status());
  Identify(files, *std::move(stored), *recovered);
  if (list_is_damaged) recovered->place.history = PlaceReport::History::kDamaged;
  if (recovered->damaged > 0) {
    LogWarning(files.folder, ": left out ", recovered->damaged, " damaged entries");
  }
  return recovered;
}

}  // namespace kvloft
