#include "server/arena/format/arena_inspection.h"

#include <fcntl.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "common/file_io.h"
#include "common/status.h"
#include "server/arena/format/arena_files.h"
#include "server/arena/format/purge_file.h"
#include "server/arena/format/table_scan.h"

namespace kvloft {
namespace {

// How long a running daemon is given to clear the records of the chunks that it has evicted.
constexpr absl::Duration kSettlingTime = absl::Milliseconds(500);
constexpr uint64_t kMostCachedBytes = 256 * kMiB;

class ArenaInspector {
 public:
  ArenaInspector(const ArenaFiles& files, Inspection& inspection)
      : files_(files), inspection_(inspection) {}

  absl::Status Run() {
    KVLOFT_ASSIGN_OR_RETURN(const uint64_t data_bytes, FileSize(files_.data.get()));
    KVLOFT_ASSIGN_OR_RETURN(TableScan scan, ScanTable(files_.table.get(), data_bytes));
    KVLOFT_RETURN_IF_ERROR(CheckPurges());
    if (!scan.header_intact) inspection_.Damaged(files_.table_path, "its header is damaged");
    if (scan.torn) inspection_.Damaged(files_.table_path, "it is cut short");
    for (const Placement& lost : scan.lost) {
      suspects_.emplace_back(&lost, "lies beyond the end of the file, or under a later chunk");
    }
    ReadChunks(scan.chunks);
    const bool in_use = files_.InUse();
    if (in_use && suspects_.size() + scan.corrupt_slots.size() > 0) absl::SleepFor(kSettlingTime);
    KVLOFT_RETURN_IF_ERROR(ReportWhatHasNotChanged(scan.corrupt_slots));
    if (in_use) {
      inspection_.Note(files_.folder + " is in use; what the daemon changed meanwhile is left out");
    } else if (!scan.stale_slots.empty()) {
      inspection_.Note(absl::StrCat(files_.table_path, " has ", scan.stale_slots.size(),
                                    " records that a crash left over; the next start clears them"));
    }
    return absl::OkStatus();
  }

 private:
  absl::Status CheckPurges() {
    if (const absl::Status places = ReadPlaces(files_.folder).status(); absl::IsDataLoss(places)) {
      inspection_.Damaged(absl::StrCat(files_.folder, "/", kPlacesFileName),
                          "it is damaged, so the next start writes it anew");
    } else {
      KVLOFT_RETURN_IF_ERROR(places);
    }
    absl::Status status = ReadPurges(files_).status();
    if (!absl::IsDataLoss(status)) return status;
    inspection_.Damaged(absl::StrCat(files_.folder, "/", kPurgeFileName),
                        absl::StrCat("it is damaged, so the next start restores it from ",
                                     kPlacesFileName, " or else erases every chunk in the folder"));
    return absl::OkStatus();
  }

  void ReadChunks(std::vector<Placement>& chunks) {
    std::ranges::sort(chunks, {}, [](const Placement& each) { return each.extents[0].first_page; });
    uint64_t size_bytes = 0;
    for (const Placement& placement : chunks) size_bytes += placement.chunk.size_bytes;
    inspection_.Expect(size_bytes);
    uint64_t cached_bytes = kMostCachedBytes;
    for (const Placement& placement : chunks) {
      // Dropping the page cache makes the bytes come from the drive, and spares what others have
      // cached.
      cached_bytes += placement.chunk.size_bytes;
      if (cached_bytes > kMostCachedBytes) {
        posix_fadvise(files_.data.get(), 0, 0, POSIX_FADV_DONTNEED);
        cached_bytes = 0;
      }
      if (const absl::Status status = Verify(placement); status.ok()) {
        inspection_.Intact(placement.chunk.size_bytes);
      } else {
        suspects_.emplace_back(&placement, status.message());
      }
    }
  }

  absl::Status Verify(const Placement& placement) {
    buffer_.resize(PagesFor(placement.chunk.size_bytes) * kPageBytes);
    Bytes rest = absl::MakeSpan(buffer_);
    for (const Extent& extent : placement.extents) {
      const Bytes part = rest.first(extent.pages * kPageBytes);
      KVLOFT_RETURN_IF_ERROR(WithContext(
          "is unreadable", ReadAt(files_.data.get(), extent.first_page * kPageBytes, part)));
      rest.remove_prefix(part.size());
    }
    return Checksum(placement.chunk, {absl::MakeSpan(buffer_)}) == placement.checksum
               ? absl::OkStatus()
               : absl::DataLossError("fails its checksum");
  }

  absl::Status ReportWhatHasNotChanged(const std::vector<uint32_t>& corrupt_slots) {
    Record record;
    for (const uint32_t slot : corrupt_slots) {
      KVLOFT_RETURN_IF_ERROR(ReadAt(files_.table.get(), SlotOffset(slot), BytesOf(record)));
      if (record.empty() || record.Intact()) continue;
      inspection_.Damaged(files_.table_path,
                          absl::StrCat("the record at byte ", SlotOffset(slot), " is damaged"));
    }
    for (const auto& [placement, fault] : suspects_) {
      const Extent& first = placement->extents.front();
      KVLOFT_RETURN_IF_ERROR(ReadAt(files_.table.get(), SlotOffset(first.slot), BytesOf(record)));
      if (!record.Intact() || record.sequence != placement->sequence) continue;
      inspection_.Damaged(files_.data_path,
                          absl::StrCat("chunk ", placement->chunk.id.key.Hex(), " at byte ",
                                       first.first_page * kPageBytes, " ", fault));
    }
    return absl::OkStatus();
  }

  const ArenaFiles& files_;
  Inspection& inspection_;
  // The chunks that seem damaged, each with the reason. A running daemon may merely have evicted
  // one since the scan.
  std::vector<std::pair<const Placement*, std::string>> suspects_;
  std::vector<std::byte> buffer_;
};

}  // namespace

absl::Status InspectArena(const std::string& folder, Inspection& inspection) {
  const absl::StatusOr<ArenaFiles> files = ArenaFiles::Open(folder, ArenaFiles::Access::kLook);
  if (absl::IsDataLoss(files.status())) {
    inspection.Damaged(folder, std::string(files.status().message()));
    return absl::OkStatus();
  }
  if (!files.ok()) return files.status();
  return WithContext(folder, ArenaInspector(*files, inspection).Run());
}

}  // namespace kvloft
