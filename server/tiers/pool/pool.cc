#include "server/tiers/pool/pool.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/vfs.h>

#include <algorithm>
#include <cstring>

#include "common/file_io.h"
#include "common/log.h"
#include "common/status.h"
#include "server/arena/format/access_log_name.h"
#include "server/arena/format/purge_file.h"

namespace kvloft {
namespace {

uint64_t FileSystemType(const ArenaFiles& files) {
  struct statfs status{};
  return fstatfs(files.data.get(), &status) == 0 ? status.f_type : 0;
}

std::vector<uint64_t> InPages(std::vector<uint64_t> sizes_bytes) {
  for (uint64_t& size : sizes_bytes) size /= kPageBytes;
  return sizes_bytes;
}

// The largest pool that one limit allows, with the cause and the remedy for an error message.
struct SizeLimit {
  uint64_t size_bytes;
  std::string cause;
  std::string remedy;
};

absl::StatusOr<SizeLimit> TightestLimit(const ArenaFiles& files, const MemoryLimits& limits) {
  KVLOFT_ASSIGN_OR_RETURN(const uint64_t free_bytes, files.RoomBytes());
  std::vector<SizeLimit> candidates = {
      {free_bytes - std::min(free_bytes, PoolTable::kStepBytes),
       absl::StrCat("the file system of ", files.folder, " has ", FormatSize(free_bytes), " free"),
       "enlarge it (in Docker, with --shm-size) or choose another memory-path"}};
  if (limits.cgroup_bytes) {
    candidates.push_back(
        {LargestPoolBytes(*limits.cgroup_bytes),
         absl::StrCat("the cgroup's memory limit is ", FormatSize(*limits.cgroup_bytes)),
         "raise the limit"});
  }
  if (limits.available_bytes) {
    const uint64_t available_bytes = *limits.available_bytes + files.HeldBytes();
    // A pool that is in memory already takes no more, so a shortage must not refuse or shrink it.
    candidates.push_back(
        {std::max(LargestPoolBytes(available_bytes), files.HeldBytes()),
         absl::StrCat("the machine has ", FormatSize(available_bytes), " available"),
         "free some memory"});
  }
  return std::ranges::min(candidates, {}, &SizeLimit::size_bytes);
}

absl::StatusOr<uint64_t> ChooseSize(const PoolOptions& options, const ArenaFiles& files,
                                    const MemoryLimits& limits) {
  KVLOFT_ASSIGN_OR_RETURN(const SizeLimit limit, TightestLimit(files, limits));
  KVLOFT_ASSIGN_OR_RETURN(const uint64_t former_bytes, FileSize(files.data.get()));
  const bool former_fits = former_bytes >= kPageBytes && former_bytes <= limit.size_bytes;
  const uint64_t size_bytes = options.size_bytes.value_or(
      former_fits ? former_bytes : std::max(limit.size_bytes / 4 / kMiB * kMiB, kMiB));
  if (size_bytes < kPageBytes) {
    return InvalidArgument("memory is ", FormatSize(size_bytes),
                           ", less than the smallest chunk; give it a unit, such as 64GiB");
  }
  if (limit.size_bytes < kPageBytes) {
    return InvalidArgument(limit.cause, ", which leaves no room for a pool; ", limit.remedy);
  }
  if (size_bytes > limit.size_bytes) {
    return InvalidArgument("memory is ", FormatSize(size_bytes), " but ", limit.cause,
                           "; lower memory to under ", FormatSize(limit.size_bytes), ", or ",
                           limit.remedy);
  }
  return size_bytes / kPageBytes * kPageBytes;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Pool>> Pool::Open(const PoolOptions& options,
                                                 const MemoryLimits& limits) {
  KVLOFT_ASSIGN_OR_RETURN(ArenaFiles files, ArenaFiles::Open(options.path));
  if (FileSystemType(files) == HUGETLBFS_MAGIC) {
    return InvalidArgument(options.path, " is on hugetlbfs, which cannot hold the pool's table; ",
                           "set memory-path to a tmpfs mounted with huge=always");
  }
  KVLOFT_ASSIGN_OR_RETURN(const uint64_t size_bytes, ChooseSize(options, files, limits));
  KVLOFT_ASSIGN_OR_RETURN(Recovered recovered, Recover(files, size_bytes / kPageBytes));
  KVLOFT_ASSIGN_OR_RETURN(const SharedFd data_file, ShareFd(files.data.get()));
  KVLOFT_ASSIGN_OR_RETURN(Mapping data, Mapping::OfFile(data_file->get(), size_bytes));
  std::unique_ptr<Pool> pool(
      new Pool(std::move(files), data_file, std::move(data), std::move(recovered), options));
  KVLOFT_RETURN_IF_ERROR(pool->PunchFreeSpace());
  KVLOFT_RETURN_IF_ERROR(pool->table_.Attach(pool->files_, size_bytes / kPageBytes));
  if (FileSystemType(pool->files_) == TMPFS_MAGIC) {
    pool->pages_.FaultInAllInBackground();
  } else {
    LogWarning(options.path, " is not on tmpfs, so the kernel will write the pool to disk; ",
               "set memory-path to a folder under /dev/shm");
  }
  return pool;
}

Pool::Pool(ArenaFiles files, const SharedFd& data_file, Mapping data, Recovered recovered,
           const PoolOptions& options)
    : files_(std::move(files)),
      data_(std::move(data)),
      pages_(data_file, files_.data_path, data_.bytes(), options.sockets),
      arena_(
          data_.size() / kPageBytes, std::move(recovered),
          [this](uint32_t slot) { table_.Clear(slot); }, options.policy,
          InPages(pages_.zone_ends())) {}

std::vector<Bytes> Pool::Pages(const Pin& pin) const {
  std::vector<Bytes> pages;
  pages.reserve(pin.placement().extents.size());
  for (const Extent& extent : pin.placement().extents) {
    pages.emplace_back(data_.data() + extent.first_page * kPageBytes, extent.pages * kPageBytes);
  }
  return pages;
}

absl::Status Pool::EnsureAllocated(const Pin& pin) {
  for (const Extent& extent : pin.placement().extents) {
    KVLOFT_RETURN_IF_ERROR(pages_.EnsureAllocated({extent.first_page, extent.pages}));
  }
  return absl::OkStatus();
}

bool Pool::IsAllocated(const Pin& pin) const {
  return std::ranges::all_of(pin.placement().extents, [this](const Extent& extent) {
    return pages_.IsAllocated({extent.first_page, extent.pages});
  });
}

void Pool::Pad(const Pin& pin) {
  const Extent& last = pin.placement().extents.back();
  const uint64_t padding_bytes = -uint64_t{pin.chunk().size_bytes} % kPageBytes;
  const Bytes padding =
      data_.bytes().first((last.first_page + last.pages) * kPageBytes).last(padding_bytes);
  // A drive may already be reading a chunk that was padded before, so zeros are not written again.
  if (std::ranges::any_of(padding, [](std::byte each) { return each != std::byte{0}; })) {
    std::ranges::fill(padding, std::byte{0});
  }
}

void Pool::Seal(const Pin& pin, uint64_t checksum) {
  Pad(pin);
  pin.Seal(checksum);
  table_.Store(pin.placement());
}

std::vector<std::string> Pool::files() const {
  return {files_.data_path, files_.table_path, absl::StrCat(files_.folder, "/", kPurgeFileName),
          absl::StrCat(files_.folder, "/", kPlacesFileName),
          absl::StrCat(files_.folder, "/", kAccessLogName)};
}

PlaceReport Pool::Place() const {
  PlaceReport report = eraser_.Report();
  report.kind = PlaceKind::kPool;
  return report;
}

TierState Pool::State() const {
  TierState state{
      .name = "memory", .type = "memory", .detail = files_.folder, .healthy = pages_.healthy()};
  state.Add(arena_.Usage());
  renewal_.AddTo(state);
  return state;
}

// A GPU copy that a dead daemon started may still write to pages that have no record. Punching them
// out of the file leaves that copy with pages that nobody reads.
absl::Status Pool::PunchFreeSpace() {
  for (const PageRange& hole : arena_.Holes()) {
    if (fallocate(files_.data.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                  hole.first * kPageBytes, hole.count * kPageBytes) == 0) {
      continue;
    }
    if (errno != EOPNOTSUPP) return ErrnoError("cannot clear the free space of ", files_.data_path);
    arena_.MarkAllFreeSpaceDirty();
    break;
  }
  return absl::OkStatus();
}

}  // namespace kvloft
