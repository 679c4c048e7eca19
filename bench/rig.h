// A scratch daemon and one engine's buffer, between which numbered sets of chunks move. A set fills
// the buffer.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "bench/scratch_daemon.h"
#include "client/cpp/client.h"

namespace kvloft::bench {

inline constexpr uint64_t kMaxChunks = 131072;  // The protocol's limit on the keys of a call.

// The keys and the bytes of each set.
struct ChunkSets {
  uint64_t chunk_bytes = 0;
  uint32_t chunks = 0;

  uint64_t size_bytes() const { return chunk_bytes * chunks; }
  std::vector<Key> Keys(uint32_t set) const;
  void Fill(uint32_t set, Bytes bytes) const;
  // DataLoss unless `bytes` are the set's.
  absl::Status Check(uint32_t set, ConstBytes bytes) const;
};

// Before a move into `bytes`, so that what was there cannot pass a check.
void Erase(Bytes bytes);

class Rig {
 public:
  static constexpr size_t kPool = 0;
  static constexpr size_t kBelowPool = 1;

  static absl::StatusOr<Rig> Start(const ScratchOptions& options, const ChunkSets& sets);

  const ScratchDaemon& daemon() const { return *daemon_; }
  const client::Client& client() const { return client_; }
  Bytes buffer() const { return {buffer_[0].data(), sets_.size_bytes()}; }
  // Whether TimeLoad can check that a load from disk passed the page cache by.
  bool counts_drive_reads() const { return daemon_->BytesReadFromDrives().has_value(); }
  // How the daemon says it reaches `tier`.
  absl::StatusOr<std::string> Describe(size_t tier) const;

  // The time until the store is acknowledged. It returns after the daemon's background work too,
  // and fails unless every chunk was taken.
  absl::StatusOr<absl::Duration> TimeStore(uint32_t set) const;
  // The time of the lookup and the load. Fails unless every byte is right and came from `tier`.
  absl::StatusOr<absl::Duration> TimeLoad(uint32_t set, size_t tier) const;

 private:
  Rig(std::unique_ptr<ScratchDaemon> daemon, client::Client client, client::Cache cache,
      client::HostBuffer buffer, const ChunkSets& sets);

  std::unique_ptr<ScratchDaemon> daemon_;
  client::Client client_;
  client::Cache cache_;
  client::HostBuffer buffer_;
  ChunkSets sets_;
};

}  // namespace kvloft::bench
