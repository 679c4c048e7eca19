// The memory pool: an arena in a mapped file on tmpfs, so that it outlives the process. It is the
// tier that engines copy to and from. Any thread may call it.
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
  // A folder, created if it is missing.
  std::string path;
  // Without it the pool keeps the size it had, or else takes a quarter of the memory there is room
  // for.
  std::optional<uint64_t> size_bytes;
  Policy policy = Policy::kAdaptive;
  // Each gets a zone of the arena.
  Sockets sockets;
};

class Pool {
 public:
  // Adopts what an earlier daemon left in the folder. InvalidArgument if the options cannot work on
  // this machine, AlreadyExists if a live daemon has the folder.
  static absl::StatusOr<std::unique_ptr<Pool>> Open(
      const PoolOptions& options, const MemoryLimits& limits = MemoryLimits::Read());

  // All of the pool's memory, for a copier to pin. Its pages are faulted in in the background.
  Bytes memory() const { return data_.bytes(); }
  // For a part of it that is about to be pinned. May wait for the kernel.
  absl::Status FaultIn(Bytes bytes) { return pages_.FaultIn(bytes); }
  // Whoever pins must also say how to unpin, for when the pool moves to new files.
  void SetUnpinning(PoolRenewal::WhileUnpinned unpinning) {
    renewal_.SetUnpinning(std::move(unpinning));
  }
  // The files that it leaves once the daemon has gone.
  std::vector<std::string> files() const;

  Arena& arena() { return arena_; }
  std::vector<Bytes> Pages(const Pin& pin) const;

  // For pages that no Pin keeps. See PoolPages::Read.
  absl::Status Read(uint64_t first_page, Bytes bytes) { return pages_.Read(first_page, bytes); }

  // Makes sure that touching the chunk's pages cannot raise SIGBUS. May wait for the kernel. A
  // chunk must pass this or IsBacked before it is filled.
  absl::Status Back(const Pin& pin);
  // Whether Back has nothing to do. Never waits.
  bool IsBacked(const Pin& pin) const;
  // Zeroes the rest of a filled chunk's last page, which still holds a former chunk's bytes. Seal
  // does it too, so this is for a chunk that is published first.
  void Pad(const Pin& pin);
  // Gives a filled chunk its checksum and its record, so that it survives a restart. May wait for
  // the kernel.
  void Seal(const Pin& pin, uint64_t checksum);

  // Notices files that have been deleted. The owner calls it several times a second.
  void Tick(absl::Time now) { renewal_.Tick(now); }
  // As a Tier's.
  void EraseDead(Tier::EraseDone done) {
    renewal_.WithFolder(
        [this, done = std::move(done)]() mutable { eraser_.EraseDead(std::move(done)); });
  }
  PlaceReport Place() const;
  TierState State() const;

 private:
  Pool(ArenaFiles files, const SharedFd& data_file, Mapping data, Recovered recovered,
       const PoolOptions& options);
  absl::Status OrphanFreeSpace();

  const ArenaFiles files_;
  const Mapping data_;
  PoolTable table_;
  PoolPages pages_;
  Arena arena_;
  Eraser eraser_{arena_, files_, {.zero = [this](PageRange range) { return pages_.Zero(range); }}};
  PoolRenewal renewal_{files_, pages_, table_, arena_, eraser_};
};

}  // namespace kvloft
