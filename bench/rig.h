// A scratch daemon and one engine, which move numbered sets of chunks between them. One set fills
// the engine's memory.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "bench/engine.h"
#include "bench/scratch_daemon.h"
#include "bench/tier_counters.h"
#include "common/mapping.h"

namespace kvloft::bench {

class Rig {
 public:
  static constexpr size_t kPool = 0;
  static constexpr size_t kBelowPool = 1;

  static absl::StatusOr<Rig> Start(const ScratchOptions& options, const ChunkSets& sets);

  const ScratchDaemon& daemon() const { return *daemon_; }
  const Engine& engine() const { return engine_; }
  const client::Client& client() const { return engine_.client(); }
  PagedMemory& memory() const { return *engine_.memory(); }
  const ChunkSets& sets() const { return memory().sets(); }
  absl::StatusOr<TierCounters> Counters(size_t tier) const;

  // Times a store until it is acknowledged, but also waits for the daemon's background work. It
  // fails unless every chunk was stored. `cpu` receives the daemon's CPU time for all of it.
  absl::StatusOr<absl::Duration> TimeStore(uint32_t set, absl::Duration* cpu = nullptr) const;
  // Times a lookup and its load. It fails unless every byte is right and came from `tier`.
  absl::StatusOr<absl::Duration> TimeLoad(uint32_t set, size_t tier,
                                          absl::Duration* cpu = nullptr) const;

  struct Loaded {
    uint64_t chunks = 0;
    uint64_t size_bytes = 0;
  };
  // Runs `load`, and fails unless everything that it loaded came from `tier`, and none of it from
  // the page cache.
  absl::Status ExpectFrom(size_t tier, absl::FunctionRef<absl::StatusOr<Loaded>()> load) const;

 private:
  Rig(std::unique_ptr<ScratchDaemon> daemon, Engine engine)
      : daemon_(std::move(daemon)), engine_(std::move(engine)) {}

  std::unique_ptr<ScratchDaemon> daemon_;
  Engine engine_;
};

}  // namespace kvloft::bench
