// The memory pool is the tier that engines copy to and from. It is an arena in a mapped file on
// tmpfs, so its chunks outlive the process. Any thread may call it.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/mapping.h"
#include "server/arena/arena.h"
#include "server/arena/erase/eraser.h"
#include "server/arena/format/arena_files.h"
#include "server/numa/sockets.h"
#include "server/tiers/pool/memory_limits.h"
#include "server/tiers/pool/pool_pages.h"
#include "server/tiers/pool/pool_renewal.h"
#include "server/tiers/pool/pool_table.h"
#include "server/tiers/tier.h"

namespace kvloft {

struct PoolOptions {
  // The pool's folder, which is created if it is missing.
  std::string path;
  // Without a size, the pool has the one from its last run if that still fits. Otherwise it takes a
  // quarter of the available memory.
  std::optional<uint64_t> size_bytes;
  Policy policy = Policy::kAdaptive;
  // Each CPU socket gets a zone of the arena in its local memory.
  Sockets sockets;
};

class Pool {
 public:
  // Opens the pool, and adopts the chunks that an earlier daemon left in the folder. Returns
  // InvalidArgument if the options cannot work on this machine, and AlreadyExists if a running
  // daemon has the folder.
  static absl::StatusOr<std::unique_ptr<Pool>> Open(
      const PoolOptions& options, const MemoryLimits& limits = MemoryLimits::Read());

  // Returns all of the pool's memory, so that it can be page-locked for a GPU. Its pages are
  // faulted in in the background.
  Bytes memory() const { return data_.bytes(); }
  // Faults in a part of the memory that is about to be page-locked. It may wait for the kernel.
  absl::Status FaultIn(Bytes bytes) { return pages_.FaultIn(bytes); }
  // Whoever page-locks the memory must say here how to unlock it while the pool moves to new files.
  void SetUnpinning(PoolRenewal::WhileUnpinned unpinning) {
    renewal_.SetUnpinning(std::move(unpinning));
  }
  // Returns the paths of the files that remain after the daemon has exited.
  std::vector<std::string> files() const;

  Arena& arena() { return arena_; }
  std::vector<Bytes> Pages(const Pin& pin) const;

  // Copies out pages that no Pin protects, and that may therefore change. See PoolPages::Read.
  absl::Status Read(uint64_t first_page, Bytes bytes) { return pages_.Read(first_page, bytes); }

  // Allocates the chunk's pages in the file, so that touching them cannot raise SIGBUS. It may wait
  // for the kernel. A chunk may be filled only after this has succeeded or IsAllocated has returned
  // true.
  absl::Status EnsureAllocated(const Pin& pin);
  // Returns whether the chunk's pages are allocated already. It never waits.
  bool IsAllocated(const Pin& pin) const;
  // Zeroes the rest of a filled chunk's last page, which still holds a former chunk's bytes. Seal
  // does it too, so this is for a chunk that is published first.
  void Pad(const Pin& pin);
  // Gives a filled chunk its checksum and its record, so that it survives a restart. May wait for
  // the kernel.
  void Seal(const Pin& pin, uint64_t checksum);

  // Checks now and then whether the pool's files have been deleted. The owner calls it several
  // times a second.
  void Tick(absl::Time now) { renewal_.Tick(now); }
  // These three behave as Tier's EraseDead, Places and State do.
  void EraseDead(Tier::EraseDone done) {
    renewal_.WithFolder(
        [this, done = std::move(done)]() mutable { eraser_.EraseDead(std::move(done)); });
  }
  PlaceReport Place() const;
  TierState State() const;

 private:
  Pool(ArenaFiles files, const SharedFd& data_file, Mapping data, Recovered recovered,
       const PoolOptions& options);
  absl::Status PunchFreeSpace();

  const ArenaFiles files_;
  const Mapping data_;
  PoolTable table_;
  PoolPages pages_;
  Arena arena_;
  Eraser eraser_{arena_, files_, {.zero = [this](PageRange range) { return pages_.Zero(range); }}};
  PoolRenewal renewal_{files_, pages_, table_, arena_, eraser_};
};

}  // namespace kvloft
