#include "server/tiers/disk/open_drive.h"

#include <linux/fiemap.h>
#include <linux/fs.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <utility>

#include "common/file_io.h"
#include "common/status.h"
#include "common/threads.h"
#include "server/arena/erase/zeroing.h"
#include "server/numa/binding.h"
#include "server/numa/drive_node.h"
#include "server/tiers/disk/boot_mark.h"

namespace kvloft {
namespace {

constexpr uint64_t kDefaultSharePercent = 80;

// Turns every error into Unavailable, except for the two codes that mean an operator's mistake.
absl::Status FaultUnlessMistake(const absl::Status& status) {
  if (status.ok() || absl::IsInvalidArgument(status) || absl::IsAlreadyExists(status)) {
    return status;
  }
  return absl::UnavailableError(status.message());
}

// Gives an error of ArenaFiles::Open the code that OpenDrive promises for it.
absl::Status ClassifyOpenError(const std::string& folder, const absl::Status& error) {
  if (absl::IsDataLoss(error)) {
    return InvalidArgument(folder, ": ", error.message(), "; remove read-only or the tier");
  }
  switch (ArenaFiles::ErrnoOf(error)) {
    case 0:
      return FaultUnlessMistake(error);
    case EACCES:
    case EEXIST:
    case EISDIR:
    case ELOOP:
    case ENAMETOOLONG:
    case ENOENT:
    case ENOTDIR:
    case EPERM:
      return absl::FailedPreconditionError(error.message());
    default:  // The advice about the path, which ends the message, does not apply.
      return absl::UnavailableError(absl::StrCat(
          error.message().substr(0, error.message().rfind("; ")), "; repair or replace the drive"));
  }
}

absl::StatusOr<uint64_t> ChooseDriveSize(const DiskOptions& options, const ArenaFiles& files) {
  const absl::StatusOr<uint64_t> former_bytes = FileSize(files.data.get());
  KVLOFT_RETURN_IF_ERROR(FaultUnlessMistake(former_bytes.status()));
  if (options.read_only) return std::max(*former_bytes, kPageBytes);
  const absl::StatusOr<uint64_t> room = files.RoomBytes();
  KVLOFT_RETURN_IF_ERROR(FaultUnlessMistake(room.status()));
  const uint64_t room_bytes = *room;
  if (room_bytes / 100 * kDefaultSharePercent < kPageBytes) {
    if (*former_bytes >= kPageBytes && *former_bytes <= room_bytes) return *former_bytes;
    return absl::FailedPreconditionError(absl::StrCat(files.folder, " is full; free some space"));
  }
  if (options.size_bytes) {
    const uint64_t share_bytes = *options.size_bytes / options.paths.size();
    if (share_bytes > room_bytes) {
      return InvalidArgument(files.folder, " has ", FormatSize(room_bytes), " free but ",
                             options.paths.size() > 1 ? "its share of size is " : "size is ",
                             FormatSize(share_bytes), "; lower size");
    }
    return share_bytes;
  }
  if (room_bytes == UINT64_MAX) {
    return InvalidArgument("the file system of ", files.folder, " reports no size; set size");
  }
  // Free space varies from one start to the next. The file keeps its size if that still fits,
  // because shrinking would move chunks.
  return std::max(room_bytes / 100 * kDefaultSharePercent,
                  *former_bytes <= room_bytes ? *former_bytes : 0);
}

// Reserves the parts of the file that have no blocks yet, or all of it if the file system cannot
// list its extents. XFS refuses fallocate unless the range fits in the free space, even where the
// file already has the blocks. SEEK_HOLE is of no use here, since it counts reserved space as a
// hole.
absl::Status ReserveHoles(int fd, uint64_t size_bytes) {
  constexpr uint32_t kExtentsPerCall = 512;
  alignas(fiemap) std::array<std::byte, sizeof(fiemap) + kExtentsPerCall * sizeof(fiemap_extent)>
      buffer{};
  auto* const map = reinterpret_cast<fiemap*>(buffer.data());
  uint64_t at = 0;
  while (at < size_bytes) {
    map->fm_start = at;
    map->fm_length = size_bytes - at;
    map->fm_extent_count = kExtentsPerCall;
    if (ioctl(fd, FS_IOC_FIEMAP, map) != 0 || map->fm_mapped_extents == 0) break;
    for (const fiemap_extent& extent :
         absl::MakeSpan(&map->fm_extents[0], map->fm_mapped_extents)) {
      if (extent.fe_logical > at)
        KVLOFT_RETURN_IF_ERROR(ReserveSpace(fd, at, extent.fe_logical - at));
      at = std::max<uint64_t>(at, extent.fe_logical + extent.fe_length);
    }
    if (at == map->fm_start) break;
  }
  return at < size_bytes ? ReserveSpace(fd, at, size_bytes - at) : absl::OkStatus();
}

absl::Status ReserveDataFile(const ArenaFiles& files, uint64_t pages) {
  const absl::Status status =
      WithContext(files.data_path, ReserveHoles(files.data.get(), pages * kPageBytes));
  if (absl::IsResourceExhausted(status) || absl::IsOutOfRange(status)) {
    return InvalidArgument(status.message(), "; lower size");
  }
  return status.ok() ? status : absl::UnavailableError(status.message());
}

absl::StatusOr<std::shared_ptr<Drive>> Adopt(const DiskOptions& options, ArenaFiles files) {
  KVLOFT_ASSIGN_OR_RETURN(const uint64_t size_bytes, ChooseDriveSize(options, files));
  const uint64_t pages = size_bytes / kPageBytes;
  if (!options.read_only) AskForWritesInPlace(files.data.get());
  // The mark is removed before recovery, because a crash while that shrinks the file leaves records
  // that name other chunks' bytes.
  const absl::StatusOr<bool> mark_is_valid = options.read_only ? true : TakeBootMark(files);
  KVLOFT_RETURN_IF_ERROR(FaultUnlessMistake(mark_is_valid.status()));
  absl::StatusOr<Recovered> recovered = Recover(files, pages);
  KVLOFT_RETURN_IF_ERROR(FaultUnlessMistake(recovered.status()));
  const int node = options.sockets.all().size() > 1 ? NodeOfFile(files.data_path) : kUnknownNode;
  const OnCpus near(options.sockets.CpusNear(node));
  absl::StatusOr<std::unique_ptr<Device>> device =
      OpenDevice(files.data_path, options.io, options.read_only);
  KVLOFT_RETURN_IF_ERROR(FaultUnlessMistake(device.status()));
  if (!options.read_only) KVLOFT_RETURN_IF_ERROR(ReserveDataFile(files, pages));
  if (options.wrap_device) device = options.wrap_device(*std::move(device));
  const bool records_are_true = *mark_is_valid || recovered->chunks.empty();
  return std::make_shared<Drive>(std::move(files), pages, *std::move(recovered), options.policy,
                                 *std::move(device), options.checkers, records_are_true);
}

}  // namespace

absl::StatusOr<std::shared_ptr<Drive>> OpenDrive(const DiskOptions& options,
                                                 const std::string& folder,
                                                 std::optional<Volume>& volume, bool try_first) {
  using enum ArenaFiles::Access;
  KVLOFT_ASSIGN_OR_RETURN(const std::optional<Volume> formerly,
                          volume ? volume : options.former_volumes(folder));
  KVLOFT_ASSIGN_OR_RETURN(volume, MountedVolumeOf(folder, formerly));
  absl::StatusOr<ArenaFiles> files =
      ArenaFiles::Open(folder, options.read_only ? kRead : kWrite, volume);
  if (!files.ok()) return ClassifyOpenError(folder, files.status());
  if (try_first && !options.read_only) {
    const absl::Status status = WriteAndReadBack(*files);
    if (!absl::IsResourceExhausted(status)) KVLOFT_RETURN_IF_ERROR(FaultUnlessMistake(status));
  }
  return UnlessOutOfThreads([&] { return Adopt(options, *std::move(files)); });
}

}  // namespace kvloft
