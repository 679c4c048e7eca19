#include "bench/trials.h"

#include <linux/magic.h>
#include <sys/vfs.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "bench/comparison.h"
#include "bench/content.h"
#include "common/size.h"
#include "common/status.h"
#include "common/streaming_copy.h"
#include "server/core/chunk.h"
#include "workload/stopwatch.h"

namespace kvloft::bench {
namespace {

constexpr uint32_t kPoolSets = 2;
constexpr uint32_t kWritePoolSets = 4;
constexpr uint32_t kWriteDiskSets = kWritePoolSets + 2;
constexpr uint64_t kBarePieceBytes = 2 * kMiB;

absl::StatusOr<struct statfs> FileSystemOf(absl::string_view flag, const std::string& folder) {
  struct statfs about{};
  if (statfs(folder.c_str(), &about) == 0) return about;
  return InvalidArgument(ErrnoError(flag, " ", folder).message(), "; name a folder that exists");
}

absl::Status CheckFreeSpace(absl::string_view flag, const std::string& folder,
                            uint64_t size_bytes) {
  KVLOFT_ASSIGN_OR_RETURN(const auto about, FileSystemOf(flag, folder));
  if (flag == "--disk-path" && about.f_type == TMPFS_MAGIC) {
    return absl::UnimplementedError(folder + " is in memory; choose another --disk-path");
  }
  if (size_bytes + kMiB <= about.f_bavail * about.f_bsize) return absl::OkStatus();
  return absl::UnimplementedError(absl::StrCat("it needs ", FormatSize(size_bytes), " free in ",
                                               folder, "; choose another ", flag));
}

absl::Status StoreEach(const Rig& rig, uint32_t first_set, uint32_t end_set) {
  for (uint32_t set = first_set; set < end_set; ++set) {
    KVLOFT_RETURN_IF_ERROR(CheckNotInterrupted());
    KVLOFT_RETURN_IF_ERROR(rig.TimeStore(set).status());
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckFolders(const Machine& machine) {
  KVLOFT_RETURN_IF_ERROR(FileSystemOf("--memory-path", machine.memory_path).status());
  return FileSystemOf("--disk-path", machine.disk_path).status();
}

absl::StatusOr<Rig> StartRig(const Machine& machine, const ChunkSets& sets, uint64_t pool_bytes,
                             uint64_t disk_bytes) {
  KVLOFT_RETURN_IF_ERROR(CheckFreeSpace("--memory-path", machine.memory_path, pool_bytes));
  ScratchOptions options{.memory_path = machine.memory_path,
                         .disk_path = machine.disk_path,
                         .memory_bytes = pool_bytes,
                         .disk_bytes = disk_bytes,
                         .threads = machine.threads};
  if (disk_bytes > 0) {
    KVLOFT_RETURN_IF_ERROR(CheckFreeSpace("--disk-path", machine.disk_path, disk_bytes));
    options.flags = {"--policy=lru"};  // With LRU we know which tier holds which chunks.
  }
  KVLOFT_ASSIGN_OR_RETURN(Rig rig, Rig::Start(options, sets));
  KVLOFT_RETURN_IF_ERROR(MapExisting(rig.daemon().pool_file()).status());
  return rig;
}

absl::Status StoreThrough(const Rig& rig, uint32_t set, uint32_t chunks, uint64_t pool_bytes) {
  const Prefix prefix = rig.sets().Whole(set).Part(0, chunks);
  const uint32_t step = rig.sets().Within(pool_bytes).chunks;
  rig.memory().Fill(prefix);
  for (uint32_t start = 0; start < chunks; start += step) {
    KVLOFT_RETURN_IF_ERROR(CheckNotInterrupted());
    KVLOFT_RETURN_IF_ERROR(
        rig.engine().TimeStore(prefix.Part(0, std::min(start + step, chunks)), start).status());
    KVLOFT_RETURN_IF_ERROR(rig.client().Drain());
  }
  return absl::OkStatus();
}

absl::StatusOr<PoolTrials> PoolTrials::Start(const Machine& machine, const ChunkSets& sets) {
  const uint64_t pool_bytes = kPoolSets * sets.size_bytes();
  KVLOFT_RETURN_IF_ERROR(
      CheckFreeSpace("--memory-path", machine.memory_path, pool_bytes + sets.size_bytes()));
  KVLOFT_ASSIGN_OR_RETURN(Mapping bare, MapLikeThePool(machine.memory_path, sets.size_bytes()));
  sets.Fill(0, bare.bytes());
  KVLOFT_ASSIGN_OR_RETURN(Rig rig, StartRig(machine, sets, pool_bytes, 0));
  KVLOFT_RETURN_IF_ERROR(StoreEach(rig, 0, kPoolSets));
  PoolTrials trials(std::move(rig), std::move(bare));
  trials.newest_ = kPoolSets - 1;
  return trials;
}

absl::StatusOr<absl::Duration> PoolTrials::Load(absl::Duration* cpu) {
  return rig_.TimeLoad(newest_, Rig::kPool, cpu);
}

absl::StatusOr<absl::Duration> PoolTrials::Store(absl::Duration* cpu) {
  KVLOFT_ASSIGN_OR_RETURN(const absl::Duration time, rig_.TimeStore(++newest_, cpu));
  KVLOFT_RETURN_IF_ERROR(Load().status());
  return time;
}

// Before the clock starts, each baseline touches the engine's memory just as the kvloft trial does,
// so that both find the CPU's caches in the same state.
absl::StatusOr<absl::Duration> PoolTrials::BareLoad() {
  const Prefix prefix = rig_.sets().Whole(0);
  rig_.memory().Erase(prefix);
  const absl::Duration time = rig_.memory().TimeScatter(bare_.bytes());
  KVLOFT_RETURN_IF_ERROR(rig_.memory().Check(prefix));
  return time;
}

absl::StatusOr<absl::Duration> PoolTrials::BareStore() {
  std::memset(bare_.data(), 0, bare_.size());
  rig_.memory().Fill(rig_.sets().Whole(0));
  const absl::Duration time = rig_.memory().TimeGather(bare_.bytes());
  KVLOFT_RETURN_IF_ERROR(BareLoad().status());
  return time;
}

absl::Duration PoolTrials::TimeChecksums() const {
  const auto chunk_bytes = static_cast<uint32_t>(rig_.sets().chunk_bytes);
  const Stopwatch watch;
  for (uint64_t at = 0; at < bare_.size(); at += chunk_bytes) {
    Checksum({.size_bytes = chunk_bytes}, {bare_.bytes().subspan(at, chunk_bytes)});
  }
  return watch.elapsed();
}

absl::StatusOr<BareDrive> BareDrive::Open(const Rig& rig, Mapping memory, bool write) {
  constexpr uint32_t kPasses = 3;
  constexpr uint64_t kTriedBytes = 256 * kMiB;
  BareDrive drive;
  drive.write_ = write;
  drive.size_bytes_ = rig.sets().size_bytes();
  KVLOFT_ASSIGN_OR_RETURN(drive.file_, BareFile::Open(rig.daemon().disk_file()));
  drive.pool_ = std::move(memory);
  const auto time = [&](uint32_t depth) {
    return drive.file_->Time(drive.MoveOf(0, std::min(drive.size_bytes_, kTriedBytes), depth));
  };
  KVLOFT_ASSIGN_OR_RETURN(
      drive.depth_,
      Fastest("choosing the depth", {4, 8, 16, 32, BareFile::kMaxDepth}, kPasses, time));
  return drive;
}

BareFile::Move BareDrive::MoveOf(uint32_t set, uint64_t size_bytes, uint32_t depth) const {
  return {.write = write_,
          .offset_bytes = set * size_bytes_,
          .size_bytes = size_bytes,
          .memory = pool_.bytes(),
          .piece_bytes = std::min<uint64_t>(kBarePieceBytes, pool_.size()),
          .depth = depth};
}

absl::StatusOr<absl::Duration> BareDrive::TimeWithCopy(uint32_t set, Bytes engine) const {
  BareFile::Move move = MoveOf(set, size_bytes_, depth_);
  move.use = [engine](uint64_t at, Bytes piece) {
    Checksum({.size_bytes = static_cast<uint32_t>(piece.size())}, {piece});
    StreamingCopy(engine.data() + at, piece.data(), piece.size());
    FinishStreamingCopies();
  };
  return file_->Time(move);
}

absl::StatusOr<absl::Duration> BareDrive::TimeFio(uint32_t sets) const {
  return file_->TimeFio(size_bytes_, sets * size_bytes_, kBarePieceBytes, depth_);
}

absl::Status BareDrive::CheckPlace(const ChunkSets& sets, uint32_t set) const {
  const Bytes page = pool_.bytes().first(kPageBytes);
  const BareFile::Move last_page{.offset_bytes = (set + 1) * size_bytes_ - kPageBytes,
                                 .size_bytes = kPageBytes,
                                 .memory = page,
                                 .piece_bytes = kPageBytes,
                                 .depth = 1};
  KVLOFT_RETURN_IF_ERROR(file_->Time(last_page).status());
  if (HasContent(sets.Keys(set).back(), page, sets.chunk_bytes - kPageBytes)) {
    return absl::OkStatus();
  }
  return absl::DataLossError("the timing is void: the bare read would read other bytes");
}

std::string BareDrive::name() const {
  if (file_->has_uring()) return write_ ? "io_uring write" : "io_uring read";
  return write_ ? "pwrite" : "pread";
}

absl::StatusOr<ReadTrials> ReadTrials::Start(const Machine& machine, const ChunkSets& sets,
                                             uint64_t pool_bytes) {
  if (pool_bytes < sets.chunk_bytes) {
    return absl::UnimplementedError("its pool would not hold a chunk; raise --prefix");
  }
  KVLOFT_RETURN_IF_ERROR(CheckFreeSpace("--memory-path", machine.memory_path, 2 * pool_bytes));
  KVLOFT_ASSIGN_OR_RETURN(Rig rig,
                          StartRig(machine, sets, pool_bytes, (kSets + 1) * sets.size_bytes()));
  for (uint32_t set = 0; set < kSets; ++set) {
    KVLOFT_RETURN_IF_ERROR(StoreThrough(rig, set, sets.chunks, pool_bytes));
  }
  const uint32_t other_chunks = std::min(sets.chunks, sets.Within(pool_bytes).chunks);
  KVLOFT_RETURN_IF_ERROR(StoreThrough(rig, kSets, other_chunks, pool_bytes));
  // Do not read into the pool itself, whose Patrol would find the chunks damaged and read them
  // again.
  KVLOFT_ASSIGN_OR_RETURN(Mapping memory, MapLikeThePool(machine.memory_path, pool_bytes));
  KVLOFT_ASSIGN_OR_RETURN(BareDrive drive,
                          BareDrive::Open(rig, std::move(memory), /*write=*/false));
  for (uint32_t set = 0; set < kSets; ++set) KVLOFT_RETURN_IF_ERROR(drive.CheckPlace(sets, set));
  return ReadTrials(std::move(rig), std::move(drive));
}

absl::StatusOr<absl::Duration> ReadTrials::Load(absl::Duration* cpu) {
  return rig_.TimeLoad(loads_++ % kSets, Rig::kBelowPool, cpu);
}

absl::StatusOr<WriteTrials> WriteTrials::Start(const Machine& machine, const ChunkSets& sets) {
  KVLOFT_ASSIGN_OR_RETURN(Rig rig, StartRig(machine, sets, kWritePoolSets * sets.size_bytes(),
                                            kWriteDiskSets * sets.size_bytes()));
  KVLOFT_RETURN_IF_ERROR(StoreEach(rig, 0, kWriteDiskSets));
  KVLOFT_ASSIGN_OR_RETURN(Mapping pool, MapExisting(rig.daemon().pool_file()));
  KVLOFT_ASSIGN_OR_RETURN(BareDrive drive, BareDrive::Open(rig, std::move(pool), /*write=*/true));
  return WriteTrials(std::move(rig), std::move(drive), kWriteDiskSets);
}

absl::StatusOr<WriteTrials::Written> WriteTrials::Store() {
  const ScratchDaemon& daemon = rig_.daemon();
  const Prefix prefix = rig_.sets().Whole(stored_++);
  KVLOFT_ASSIGN_OR_RETURN(const TierCounters before, rig_.Counters(Rig::kBelowPool));
  const std::optional<uint64_t> drive_before = daemon.BytesWrittenToDrives();
  rig_.memory().Fill(prefix);

  Written written;
  const absl::Duration cpu_before = daemon.CpuTime();
  KVLOFT_ASSIGN_OR_RETURN(written.time, rig_.engine().TimeStore(prefix));
  const Stopwatch watch;
  KVLOFT_RETURN_IF_ERROR(rig_.client().Drain());
  written.time += watch.elapsed();
  written.cpu = daemon.CpuTime() - cpu_before;

  if (drive_before) written.drive_bytes = daemon.BytesWrittenToDrives().value_or(0) - *drive_before;
  KVLOFT_ASSIGN_OR_RETURN(const TierCounters after, rig_.Counters(Rig::kBelowPool));
  if (after.written_bytes - before.written_bytes == rig_.sets().size_bytes()) return written;
  return absl::UnknownError("the timing is void: the cascade has dropped chunks");
}

absl::StatusOr<absl::Duration> WriteTrials::BareWrite() {
  return drive_.Time(bare_writes_++ % kWriteDiskSets);
}

absl::Status WriteTrials::CheckBytes() {
  const uint32_t set = std::exchange(stored_, stored_ + kWritePoolSets + 1);
  KVLOFT_RETURN_IF_ERROR(StoreEach(rig_, set, stored_));
  return rig_.TimeLoad(set, Rig::kBelowPool).status();
}

}  // namespace kvloft::bench
