// A scratch daemon with a disk tier, and an engine for measuring the index. Its chunks have the
// smallest size, since the time of an index operation depends on the number of keys and not on
// their bytes.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "bench/scratch_daemon.h"
#include "bench/trials.h"
#include "client/cpp/client.h"
#include "common/size.h"

namespace kvloft::bench {

class PromptRig {
 public:
  static constexpr uint64_t kChunkBytes = 4 * kKiB;

  // Prompts with different numbers share no key.
  static std::vector<Key> Keys(uint64_t prompt, uint32_t count);

  // No prompt may have more than `most_keys`.
  static absl::StatusOr<PromptRig> Start(const Machine& machine, uint64_t pool_chunks,
                                         uint64_t disk_chunks, uint32_t most_keys);

  const ScratchDaemon& daemon() const { return *daemon_; }
  const client::Client& client() const { return client_; }

  // Times a store until it is acknowledged. It fails unless every chunk was stored.
  absl::StatusOr<absl::Duration> TimeStore(absl::Span<const Key> keys) const;

  struct TimedHit {
    client::Hit hit;
    absl::Duration time;
  };
  // Times a lookup as an engine's scheduler makes it: for a new request, with a lease and a prefill
  // cost. It fails unless `held` chunks hit.
  absl::StatusOr<TimedHit> TimeLookup(absl::Span<const Key> keys, uint32_t held);
  // Fails unless every byte is right.
  absl::StatusOr<absl::Duration> TimeLoad(const client::Hit& hit, absl::Span<const Key> keys) const;

  // Times a call with an empty request and response, for which the daemon does nothing. Any thread
  // may call it.
  absl::StatusOr<absl::Duration> TimeEmptyCall() const;
  // Returns when the daemon has finished the bookkeeping that it defers until after answering a
  // lookup.
  absl::Status Settle() const;

 private:
  PromptRig(std::unique_ptr<ScratchDaemon> daemon,
            std::shared_ptr<client::internal::Connection> connection, client::Client client,
            client::Cache cache, client::HostBuffer buffer);

  std::unique_ptr<ScratchDaemon> daemon_;
  std::shared_ptr<client::internal::Connection> connection_;  // It carries the empty calls.
  client::Client client_;
  client::Cache cache_;
  client::HostBuffer buffer_;
  uint64_t requests_ = 0;
};

// Returns the median of `calls` timings.
absl::StatusOr<absl::Duration> MedianOf(uint32_t calls,
                                        absl::FunctionRef<absl::StatusOr<absl::Duration>()> time);

}  // namespace kvloft::bench
