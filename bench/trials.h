// The moves of the data path, each paired with a "bare" baseline that does the same without kvloft.
// A call makes one move, checks it outside the timing, and returns its time. Calls may come in any
// order.
//
// Each Start returns Unimplemented if the folders are unsuitable for the moves.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "bench/baselines.h"
#include "bench/rig.h"

namespace kvloft::bench {

struct Machine {
  // The daemon's copies and the memcpy baseline use the same number of threads.
  int threads = 1;
  std::string memory_path = "/dev/shm";
  std::string disk_path = "/var/tmp";
};

// Returns InvalidArgument unless both folders exist.
absl::Status CheckFolders(const Machine& machine);

// Starts a rig with its whole pool faulted in, and with a disk tier unless `disk_bytes` is 0.
absl::StatusOr<Rig> StartRig(const Machine& machine, const ChunkSets& sets, uint64_t pool_bytes,
                             uint64_t disk_bytes);

// Trials on a full pool with no tier behind it.
class PoolTrials {
 public:
  static absl::StatusOr<PoolTrials> Start(const Machine& machine, const ChunkSets& sets);

  absl::StatusOr<absl::Duration> Load(absl::Duration* cpu = nullptr);
  absl::StatusOr<absl::Duration> Store(absl::Duration* cpu = nullptr);
  absl::StatusOr<absl::Duration> BareLoad();
  absl::StatusOr<absl::Duration> BareStore();
  // Times the checksums of one set on one thread. The set is in memory but not in the CPU's cache.
  absl::Duration TimeChecksums() const;

 private:
  PoolTrials(Rig rig, Mapping bare) : rig_(std::move(rig)), bare_(std::move(bare)) {}

  Rig rig_;
  Mapping bare_;  // The memcpy baseline uses this instead of the pool. It holds set 0.
  uint32_t newest_ = 0;
};

// The baseline for a drive. A file's position on the drive, and how scattered the destination pages
// are, can each change the rate severalfold. So bare I/O uses the daemon's own file, and memory
// like its pool. A write corrupts the chunks that it lands on, which must not be loaded again.
class BareDrive {
 public:
  // Tries several queue depths, and uses the fastest.
  static absl::StatusOr<BareDrive> Open(const Rig& rig, Mapping memory, bool write);

  // Times the I/O at the offset that the set would have if the sets lay in order in the file.
  absl::StatusOr<absl::Duration> Time(uint32_t set) const {
    return file_->Time(MoveOf(set, size_bytes_, depth_));
  }
  // Times the same read, by a thread that also checksums each piece and copies it to `engine`.
  absl::StatusOr<absl::Duration> TimeWithCopy(uint32_t set, Bytes engine) const;
  absl::StatusOr<absl::Duration> TimeFio(uint32_t sets) const;
  // Returns DataLoss unless the set really ends at that offset.
  absl::Status CheckPlace(const ChunkSets& sets, uint32_t set) const;

  std::string name() const;

 private:
  BareFile::Move MoveOf(uint32_t set, uint64_t size_bytes, uint32_t depth) const;

  std::unique_ptr<BareFile> file_;
  Mapping pool_;
  bool write_ = false;
  uint64_t size_bytes_ = 0;
  uint32_t depth_ = 0;
};

// Trials on two sets on disk, which are loaded in turn through a pool that is full of other chunks.
class ReadTrials {
 public:
  static constexpr uint32_t kSets = 2;

  // `pool_bytes` must be less than two sets.
  static absl::StatusOr<ReadTrials> Start(const Machine& machine, const ChunkSets& sets,
                                          uint64_t pool_bytes);

  const BareDrive& drive() const { return drive_; }
  absl::StatusOr<absl::Duration> Load(absl::Duration* cpu = nullptr);
  absl::StatusOr<absl::Duration> BareRead() { return drive_.Time(bare_reads_++ % kSets); }
  absl::StatusOr<absl::Duration> BareLoad() {
    return drive_.TimeWithCopy(bare_reads_++ % kSets, rig_.memory().bytes());
  }

 private:
  ReadTrials(Rig rig, BareDrive drive) : rig_(std::move(rig)), drive_(std::move(drive)) {}

  Rig rig_;
  BareDrive drive_;
  uint32_t loads_ = 0;
  uint32_t bare_reads_ = 0;
};

// Trials on new sets, which pass through a full pool to a full disk tier.
class WriteTrials {
 public:
  struct Written {
    // Both run from the start of the store until it is on the drive, since its copy and its write
    // overlap.
    absl::Duration time;
    absl::Duration cpu;
    std::optional<uint64_t> drive_bytes;  // The bytes written, if the kernel counts them.
  };

  static absl::StatusOr<WriteTrials> Start(const Machine& machine, const ChunkSets& sets);

  const BareDrive& drive() const { return drive_; }
  absl::StatusOr<Written> Store();
  absl::StatusOr<absl::Duration> BareWrite();
  // Stores one more set and loads it from the drive. Bare writes have corrupted the earlier sets.
  absl::Status CheckBytes();

 private:
  WriteTrials(Rig rig, BareDrive drive, uint32_t stored)
      : rig_(std::move(rig)), drive_(std::move(drive)), stored_(stored) {}

  Rig rig_;
  BareDrive drive_;
  uint32_t stored_;
  uint32_t bare_writes_ = 0;
};

// Stores a set, in parts if it is larger than the pool, and waits until it is on disk.
absl::Status StoreThrough(const Rig& rig, uint32_t set, uint32_t chunks, uint64_t pool_bytes);

}  // namespace kvloft::bench
