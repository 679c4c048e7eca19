// Patrol scrubbing, as ECC memory does it: verifies the pool's chunks in the background, for the
// sake of loads that cannot: a GPU copies by DMA, and one of several ranks sees only its slice. It
// also logs the damage that any reader of the pool has found, and has those chunks read again from
// a tier. Any thread may call it.
//
// It reads at a fixed rate whatever the pool's size, and takes turns between the chunks that such
// loads have just delivered and a round over all chunks. It pins nothing, so it has no say in what
// is evicted. A chunk that leaves the pool while it is being read is passed over.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "common/mutex.h"
#include "server/cache/model/runtime.h"
#include "server/cache/tiering/promoter.h"
#include "server/cache/tiering/read_verifier.h"
#include "server/core/running_checksums.h"

namespace kvloft {

class Patrol {
 public:
  static constexpr absl::Duration kStepInterval = absl::Milliseconds(250);
  static constexpr uint64_t kStepBytes = 2 * kMiB;
  // From the start of one round to the next, for a pool that takes less to read.
  static constexpr absl::Duration kRoundInterval = absl::Seconds(10);

  Patrol(Pool& pool, ReadVerifier& verifier, Promoter& promoter, Runtime& runtime);

  // Posts the next step to the workers, if one is due.
  void Tick();

 private:
  // The verification of one chunk, which may take many steps.
  struct Check {
    Placement placement;
    RunningChecksums checksum;
    size_t extent = 0;
    uint64_t read_pages = 0;  // Of that extent.
  };

  void Step();
  std::optional<ChunkId> NextInRound();
  bool BeginCheck();
  void ContinueCheck();
  void ReplaceDropped();
  void Spend(uint64_t size_bytes) { budget_bytes_ -= std::min(budget_bytes_, size_bytes); }

  Pool& pool_;
  ReadVerifier& verifier_;
  Promoter& promoter_;
  Runtime& runtime_;

  Mutex mutex_{LockRank::kPatrol};
  absl::Time next_step_ ABSL_GUARDED_BY(mutex_);
  bool stepping_ ABSL_GUARDED_BY(mutex_) = false;

  // The rest belongs to the one step that is running.
  uint64_t budget_bytes_ = 0;
  absl::Time next_round_;
  ListCursor cursor_;
  std::vector<ChunkId> listed_;
  bool rounds_turn_ = false;
  std::unique_ptr<Check> check_;
  std::vector<std::byte> buffer_;
};

}  // namespace kvloft
