// The kvloft client library. docs/cpp.md is its manual.
//
// Any thread may call any object here, and they may be destroyed in any order. All of them work
// again after the daemon restarts. A miss and a dropped store are results. The errors are:
//   Unavailable        The daemon cannot be reached.
//   DeadlineExceeded   It did not answer within the timeout.
//   InvalidArgument, PermissionDenied, ResourceExhausted   It refused, and the message says why.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "client/cpp/options.h"
#include "client/cpp/transfer.h"
#include "common/id.h"

namespace kvloft {
class Mapping;
}

namespace kvloft::client {

namespace internal {
class Connection;
class LeaseHandle;
struct MemoryHandle;
struct OpenedNamespace;
}  // namespace internal

// Memory that the daemon copies to and from. It stays registered until its last copy and its last
// Transfer are destroyed, which does not wait for the daemon.
class Memory {
 public:
  // Ends the registration now, and waits until the daemon has unmapped the memory.
  absl::Status Unregister() const;

 private:
  friend class Cache;
  friend class Hit;
  explicit Memory(std::shared_ptr<internal::MemoryHandle> handle) : handle_(std::move(handle)) {}

  std::shared_ptr<internal::MemoryHandle> handle_;
};

// Shared memory for whole chunks. Its slot numbers serve as block ids, in every group.
class HostBuffer : public Memory {
 public:
  uint32_t slots() const { return slots_; }
  absl::Span<std::byte> chunk(uint32_t slot, size_t group = 0) const {
    const size_t chunk_bytes = groups_[group].size() / slots_;
    return groups_[group].subspan(slot * chunk_bytes, chunk_bytes);
  }
  // The same for the first group.
  absl::Span<std::byte> operator[](uint32_t slot) const { return chunk(slot); }

 private:
  friend class Cache;
  explicit HostBuffer(Memory memory) : Memory(std::move(memory)) {}

  std::shared_ptr<Mapping> mapping_;
  std::vector<absl::Span<std::byte>> groups_;
  uint32_t slots_ = 0;
};

// What a lookup found. Its lease keeps the chunks from eviction, and ends when its last copy and
// the last Transfer from its Load are destroyed, which does not wait for the daemon.
class Hit {
 public:
  // The boundary at which the engine can resume. It equals the lookup's `start` on a miss.
  uint32_t count() const { return count_; }
  // Where the hit would end if its sliding windows and recurrent states were cached too. That is a
  // good place to store them.
  uint32_t reach() const { return reach_; }
  // The id that other ranks pass to Cache::Load while this Hit exists, or nothing on a miss. Send
  // them the 16 bytes of view(), which LeaseId::FromBytes reads.
  std::optional<LeaseId> lease() const;

  // Delivers no chunk if the lease has ended.
  Transfer Load(const Memory& memory, const Blocks& blocks, LoadOptions options = {}) const;
  // Ends the lease now, and waits until the daemon has heard of it. Wait for the loads first: one
  // that has not reached the daemon by then delivers nothing.
  absl::Status Release() const;

 private:
  friend class Cache;
  Hit() = default;

  uint32_t count_ = 0;
  uint32_t reach_ = 0;
  std::shared_ptr<internal::LeaseHandle> lease_;
};

// One namespace. In every call `keys` is a prompt's chain from its first key.
class Cache {
 public:
  // One chained key for each whole chunk of `tokens`.
  std::vector<Key> Keys(absl::Span<const uint32_t> tokens, absl::string_view salt = "") const;

  // Both need a Unix socket. `layouts` has one entry for each group, and all regions are of one
  // kind. The memory must stay valid while it is registered.
  absl::StatusOr<HostBuffer> CreateHostBuffer(uint32_t slots) const;
  absl::StatusOr<Memory> Register(const std::vector<Region>& regions,
                                  const std::vector<Layout>& layouts) const;

  absl::StatusOr<Hit> Lookup(absl::Span<const Key> keys, const LookupOptions& options = {}) const;
  // Starts moving a hit into the pool, without a lease, and returns where it ends.
  absl::StatusOr<uint32_t> Prefetch(absl::Span<const Key> keys, LookupOptions options = {}) const;
  // Neither waits for the daemon. Leave the blocks alone until the Transfer is done.
  Transfer Store(absl::Span<const Key> keys, const Memory& memory, const Blocks& blocks,
                 StoreOptions options = {}) const;
  Transfer Load(LeaseId lease, const Memory& memory, const Blocks& blocks,
                LoadOptions options = {}) const;

  // Announces the engine's own prefix cache under a random id, and returns what each of `keys` is
  // worth. Call it for each request, so that a daemon that has restarted learns of it again. A new
  // id stands for an emptied cache, and 0 for none. A Client has one such cache at most.
  absl::StatusOr<std::vector<float>> ReportEngineCache(uint64_t id, uint64_t capacity_bytes,
                                                       absl::Span<const Key> keys = {}) const;

  // These carry the bytes in the call, so they work over TCP. They need one group without a window.
  // Put returns how many of `chunks`, the first of which is at `start`, are now held. Get returns
  // the chunks that are held from `start` on.
  absl::StatusOr<uint32_t> Put(absl::Span<const Key> keys, absl::Span<const std::string> chunks,
                               uint32_t start = 0, absl::Duration keep = {}) const;
  absl::StatusOr<std::vector<std::string>> Get(absl::Span<const Key> keys,
                                               uint32_t start = 0) const;

 private:
  friend class Client;
  Cache() = default;

  std::shared_ptr<internal::Connection> connection_;
  std::shared_ptr<const internal::OpenedNamespace> namespace_;
};

// A connection to one daemon. It shows as an engine in `kvloft status` from its first lookup or
// registration, until it and all that came from it are destroyed.
class Client {
 public:
  // `address` is unix://PATH or HOST:PORT. Empty means $KVLOFT_ADDRESS, or else the default socket.
  // Fails at once if nothing listens there.
  static absl::StatusOr<Client> Connect(absl::string_view address = "",
                                        const ConnectOptions& options = {});

  absl::StatusOr<Cache> Open(const Namespace& spec) const;
  // For a plain model: one group and no fingerprint.
  absl::StatusOr<Cache> Open(absl::string_view name, uint64_t chunk_bytes,
                             uint32_t chunk_tokens) const;

  // Returns when the cascades under way have ended. `timeout` replaces the client's, and may be
  // infinite.
  absl::Status Drain(std::optional<absl::Duration> timeout = std::nullopt) const;
  // Returns when the chunks are erased from every tier, for good. Aborted if a tier could not do
  // that in time: they are not served all the same, and the daemon keeps trying.
  absl::Status Purge(const PurgeScope& scope,
                     std::optional<absl::Duration> timeout = std::nullopt) const;
  // What `kvloft retire` does.
  absl::Status Retire(const std::string& location) const;
  // What `kvloft status --json` prints.
  absl::StatusOr<std::string> StatusJson() const;

 private:
  Client() = default;

  std::shared_ptr<internal::Connection> connection_;
};

}  // namespace kvloft::client
