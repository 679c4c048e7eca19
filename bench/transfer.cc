#include "bench/transfer.h"

#include <linux/magic.h>
#include <sys/vfs.h>

#include <algorithm>
#include <utility>

#include "bench/baselines.h"
#include "bench/rig.h"
#include "common/status.h"
#include "workload/progress.h"

namespace kvloft::bench {
namespace {

constexpr uint64_t kDefaultSizeBytes = 256 * kMiB;
constexpr uint32_t kPoolSets = 4;
// More than the pool holds, so that loading them in a cycle never finds one there.
constexpr uint32_t kCycleSets = kPoolSets + 1;

absl::StatusOr<struct statfs> FileSystemOf(absl::string_view flag, const std::string& folder) {
  struct statfs about{};
  if (statfs(folder.c_str(), &about) == 0) return about;
  return InvalidArgument(ErrnoError(flag, " ", folder).message(), "; name a folder that exists");
}

absl::StatusOr<ChunkSets> ChooseSets(const TransferOptions& options) {
  if (options.chunk_bytes % (4 * kKiB) != 0) {
    return InvalidArgument("--chunk-bytes must be a multiple of 4 KiB, for O_DIRECT");
  }
  KVLOFT_ASSIGN_OR_RETURN(const auto memory, FileSystemOf("--memory-path", options.memory_path));
  // The pool, the baseline's memory, and a margin.
  const uint64_t room_bytes = memory.f_bavail * memory.f_bsize / (kPoolSets + 2);
  const uint64_t size_bytes = options.size_bytes.value_or(
      std::max(std::min(kDefaultSizeBytes, room_bytes), options.chunk_bytes));
  const uint64_t chunks = size_bytes / options.chunk_bytes;
  if (chunks == 0 || chunks > kMaxChunks) {
    return InvalidArgument("--size must hold 1 to ", kMaxChunks, " chunks of ",
                           FormatSize(options.chunk_bytes));
  }
  if (size_bytes > room_bytes) {
    return InvalidArgument("moves of ", FormatSize(size_bytes), " need ", kPoolSets + 2,
                           " times as much free in ", options.memory_path,
                           "; lower --size or --chunk-bytes, or choose another --memory-path");
  }
  return ChunkSets{options.chunk_bytes, static_cast<uint32_t>(chunks)};
}

class Measurement {
 public:
  Measurement(const ChunkSets& sets, Bytes memory, TransferResult& result)
      : sets_(sets), memory_(memory), options_(result.options), result_(result) {}

  absl::Status MeasurePool() {
    // Storing more than it holds faults in every page of the pool.
    KVLOFT_ASSIGN_OR_RETURN(const Rig rig, StartAndStore(kCycleSets, /*with_disk=*/false));
    uint32_t newest = kCycleSets - 1;
    Workers workers("bench-copy", options_.threads);
    const auto copy = [&](Bytes from, Bytes to) -> absl::StatusOr<absl::Duration> {
      const absl::Duration time = TimeMemcpy(from, to, sets_.chunk_bytes, workers);
      KVLOFT_RETURN_IF_ERROR(sets_.Check(newest, to));
      return time;
    };
    // Each baseline touches the engine's buffer just as its partner does before the clock starts,
    // so both find the processor's caches in the same state.
    const auto bare_load = [&] {
      Erase(rig.buffer());
      return copy(memory_, rig.buffer());
    };
    const auto bare_store = [&] {
      Erase(memory_);
      sets_.Fill(newest, rig.buffer());
      return copy(rig.buffer(), memory_);
    };
    const auto load = [&] { return rig.TimeLoad(newest, Rig::kPool); };
    const auto store = [&]() -> absl::StatusOr<absl::Duration> {
      KVLOFT_ASSIGN_OR_RETURN(const absl::Duration time, rig.TimeStore(++newest));
      KVLOFT_RETURN_IF_ERROR(load().status());
      return time;
    };
    sets_.Fill(newest, memory_);
    KVLOFT_RETURN_IF_ERROR(RunContest({"pool load", "memcpy", load, bare_load}));
    return RunContest({"pool store", "memcpy", store, bare_store});
  }

  // Unimplemented if the folder is not fit for it.
  absl::Status MeasureDisk() {
    KVLOFT_ASSIGN_OR_RETURN(const auto about, FileSystemOf("--disk-path", options_.disk_path));
    if (about.f_type == TMPFS_MAGIC) {
      return absl::UnimplementedError(options_.disk_path + " is in memory");
    }
    // The later half pushes the earlier out of the pool.
    KVLOFT_ASSIGN_OR_RETURN(const Rig rig, StartAndStore(2 * kCycleSets, /*with_disk=*/true));
    // Where a file lies on the drive, and how scattered the pages are that it is read into, each
    // change the rate severalfold. So the bare read uses the daemon's own file and pool. That
    // spoils the pool's chunks, none of which is loaded again.
    KVLOFT_ASSIGN_OR_RETURN(const auto file, BareFile::Open(rig.daemon().disk_file()));
    KVLOFT_ASSIGN_OR_RETURN(pool_, MapExisting(rig.daemon().pool_file()));
    constexpr uint32_t kFirstDepth = 16;
    constexpr uint32_t kPasses = 5;
    KVLOFT_ASSIGN_OR_RETURN(
        const uint32_t part,
        Fastest("choosing the pages", {0, 1, 2, 3}, kPasses,
                [&](uint32_t tried) { return TimeBareRead(*file, tried, kFirstDepth); }));
    KVLOFT_ASSIGN_OR_RETURN(
        const uint32_t depth,
        Fastest("choosing the depth", {4, 8, 16, 32, BareFile::kMaxDepth}, kPasses,
                [&](uint32_t tried) { return TimeBareRead(*file, part, tried); }));
    KVLOFT_ASSIGN_OR_RETURN(const std::string tier, rig.Describe(Rig::kBelowPool));
    Note("The disk tier: ", tier, ".");
    Note("The bare read ran at depth ", depth, ", into quarter ", part + 1,
         " of the pool: the fastest of those tried.");
    if (!file->has_uring()) Note("This kernel forbids io_uring, so the bare read used threads.");
    if (!rig.counts_drive_reads()) Note("This kernel does not count a process's reads of drives.");

    uint32_t loads = 0;
    Contest contest{"disk load", file->has_uring() ? "io_uring read" : "pread",
                    [&] { return rig.TimeLoad(loads++ % kCycleSets, Rig::kBelowPool); },
                    [&] { return TimeBareRead(*file, part, depth); },
                    [&] {
                      return file->TimeFio(sets_.size_bytes(), kCycleSets * sets_.size_bytes(),
                                           sets_.chunk_bytes, depth);
                    }};
    if (const absl::Status fio = contest.fio().status(); !fio.ok()) {
      Note("No figure from fio: ", fio.message(), ".");
      contest.fio = nullptr;
    }
    return RunContest(contest);
  }

  template <typename... Parts>
  void Note(const Parts&... parts) {
    result_.notes.push_back(absl::StrCat(parts...));
  }

 private:
  absl::Status RunContest(const Contest& contest) {
    KVLOFT_ASSIGN_OR_RETURN(Comparison comparison,
                            Compare(contest, sets_.size_bytes(), options_.rounds));
    result_.comparisons.push_back(std::move(comparison));
    return absl::OkStatus();
  }

  absl::StatusOr<Rig> StartAndStore(uint32_t stored_sets, bool with_disk) const {
    const ScratchOptions scratch{
        .memory_path = options_.memory_path,
        .disk_path = options_.disk_path,
        .memory_bytes = kPoolSets * sets_.size_bytes(),
        .disk_bytes = with_disk ? (stored_sets + 1) * sets_.size_bytes() : 0,
        .threads = options_.threads};
    ProgressBar progress(with_disk ? "filling the disk tier" : "filling the pool", stored_sets);
    progress.Show(0);
    KVLOFT_ASSIGN_OR_RETURN(Rig rig, Rig::Start(scratch, sets_));
    for (uint32_t set = 0; set < stored_sets; ++set) {
      KVLOFT_RETURN_IF_ERROR(CheckNotInterrupted());
      KVLOFT_RETURN_IF_ERROR(rig.TimeStore(set).status());
      progress.Show(set + 1);
    }
    return rig;
  }

  // Sets that went into an empty tier one after another lie in its file in that order.
  absl::StatusOr<absl::Duration> TimeBareRead(BareFile& file, uint32_t part, uint32_t depth) {
    const uint64_t size_bytes = sets_.size_bytes();
    const Bytes to = pool_.bytes().subspan(part * size_bytes, size_bytes);
    const uint32_t set = bare_reads_++ % kCycleSets;
    Erase(to);
    KVLOFT_ASSIGN_OR_RETURN(const absl::Duration time,
                            file.TimeRead(set * size_bytes, to, sets_.chunk_bytes, depth));
    KVLOFT_RETURN_IF_ERROR(sets_.Check(set, to));
    return time;
  }

  const ChunkSets sets_;
  // What memcpy uses in place of the pool.
  const Bytes memory_;
  Mapping pool_;
  const TransferOptions& options_;
  TransferResult& result_;
  uint32_t bare_reads_ = 0;
};

}  // namespace

absl::StatusOr<TransferResult> MeasureTransfers(const TransferOptions& options) {
  KVLOFT_ASSIGN_OR_RETURN(const ChunkSets sets, ChooseSets(options));
  KVLOFT_RETURN_IF_ERROR(FileSystemOf("--disk-path", options.disk_path).status());
  KVLOFT_ASSIGN_OR_RETURN(const Mapping memory,
                          MapLikeThePool(options.memory_path, sets.size_bytes()));
  TransferResult result{.options = options};
  result.options.size_bytes = sets.size_bytes();
  Measurement measurement(sets, memory.bytes(), result);
  if (sets.size_bytes() < kDefaultSizeBytes / 2) {
    measurement.Note("Moves this small measure the processor's caches and the cost of a call too.");
  }
  CatchInterrupts();
  absl::Status status = measurement.MeasurePool();
  if (status.ok()) status = measurement.MeasureDisk();
  // Ctrl-C reaches the daemon too, and whatever failed for that reason is beside the point.
  KVLOFT_RETURN_IF_ERROR(CheckNotInterrupted());
  if (absl::IsUnimplemented(status)) {
    measurement.Note("No disk figures: ", status.message(), "; choose another --disk-path.");
  } else if (!status.ok()) {
    return status;
  }
  return result;
}

}  // namespace kvloft::bench
