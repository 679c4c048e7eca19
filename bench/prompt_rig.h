// A scratch daemon with a disk tier, and an engine whose prompts have the smallest chunks: the time
// of a call on the index follows the number of its keys, and not their bytes.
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

  // Until the acknowledgement. Fails unless every chunk was taken.
  absl::StatusOr<absl::Duration> TimeStore(absl::Span<const Key> keys) const;

  struct TimedHit {
    client::Hit hit;
    absl::Duration time;
  };
  // As an engine's scheduler makes it: for a new request, with a lease and a cost of prefill.
  // Fails unless it finds `held` chunks.
  absl::StatusOr<TimedHit> TimeLookup(absl::Span<const Key> keys, uint32_t held);
  // Fails unless every byte is right.
  absl::StatusOr<absl::Duration> TimeLoad(const client::Hit& hit, absl::Span<const Key> keys) const;

  // A call with an empty message each way, for which the daemon does nothing. Any thread may make
  // it.
  absl::StatusOr<absl::Duration> TimeEmptyCall() const;
  // Returns when the daemon has done what follows the answers to lookups.
  absl::Status Settle() const;

 private:
  PromptRig(std::unique_ptr<ScratchDaemon> daemon,
            std::shared_ptr<client::internal::Connection> connection, client::Client client,
            client::Cache cache, client::HostBuffer buffer);

  std::unique_ptr<ScratchDaemon> daemon_;
  std::shared_ptr<client::internal::Connection> connection_;  // For the empty calls.
  client::Client client_;
  client::Cache cache_;
  client::HostBuffer buffer_;
  uint64_t requests_ = 0;
};

// The median of so many timings.
absl::StatusOr<absl::Duration> MedianOf(uint32_t calls,
                                        absl::FunctionRef<absl::StatusOr<absl::Duration>()> time);

}  // namespace kvloft::bench
