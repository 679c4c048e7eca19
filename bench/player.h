// Plays one request at a time as an engine would: it loads what hits and stores the rest. A prompt
// passes through a fixed window of chunks, so memory does not grow with the prompt.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "client/cpp/client.h"

namespace kvloft::bench {

// The outcome of one request. The times exclude generating and checking the bytes.
struct Played {
  uint64_t engine_chunks = 0;  // The leading chunks that the engine's own cache had.
  uint64_t hit_chunks = 0;     // Those that followed from the daemon.
  uint64_t wrong_chunks = 0;
  uint64_t stored_chunks = 0;
  uint64_t dropped_chunks = 0;
  absl::Duration load_time;  // It includes the lookup.
  absl::Duration store_time;
};

struct PlayerOptions {
  uint64_t chunk_bytes = 0;
  uint32_t window_chunks = 0;
  // If it is false, the bytes travel in Put and Get messages.
  bool shared_memory = true;
  // How long to wait for a frozen daemon to stop using the window's blocks.
  absl::Duration blocks_free_timeout;
};

class Player {
 public:
  static absl::StatusOr<Player> Create(const client::Cache& cache, const PlayerOptions& options);

  // Load and Store may be retried after an error. Each resets its counts, except that of wrong
  // chunks.
  absl::Status Load(absl::Span<const Key> keys, Played& played) const;
  // Stores the chunks after the hit. Even with nothing new, it marks the prompt as used.
  absl::Status Store(absl::Span<const Key> keys, Played& played) const;

  // These are for an engine with a cache of its own, and need shared memory. The load begins after
  // `played.engine_chunks`, and calls `make_room` once it has its lease.
  absl::Status LoadShared(absl::Span<const Key> keys, Played& played,
                          absl::FunctionRef<absl::Status()> make_room) const;
  // Stores the whole prompt as one that the engine goes on holding, and returns its origins.
  absl::StatusOr<std::vector<std::string>> StoreHeld(absl::Span<const Key> keys,
                                                     uint64_t engine_cache, Played& played) const;
  // Offers the chain's last chunks, one for each origin.
  absl::Status Offer(absl::Span<const Key> keys, absl::Span<const std::string> origins) const;

 private:
  Player(client::Cache cache, const PlayerOptions& options)
      : cache_(std::move(cache)), options_(options) {}

  void FillWindow(absl::Span<const Key> keys) const;
  absl::Status LoadInline(absl::Span<const Key> keys, Played& played) const;
  absl::StatusOr<uint32_t> StoreWindow(absl::Span<const Key> keys, uint32_t start, uint32_t count,
                                       absl::Duration& time) const;

  client::Cache cache_;
  PlayerOptions options_;
  std::optional<client::HostBuffer> buffer_;
};

// Returns the slots 0 to `count` - 1 of a host buffer.
client::Blocks FirstSlots(size_t count);

}  // namespace kvloft::bench
