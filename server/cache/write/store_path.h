// The stores under way: brings the slices of each together, copies them, and hands what is
// published to the cascades. Any thread may call it.
#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "common/fair_limiter.h"
#include "common/histogram.h"
#include "common/mutex.h"
#include "server/cache/write/store.h"

namespace kvloft {

class StorePath {
 public:
  explicit StorePath(Hierarchy& hierarchy);

  // `blocks` stands for `params.transfer`. `done` is left alone on an error.
  absl::Status Start(std::unique_ptr<EngineBlocks> blocks, const StoreParams& params,
                     TransferDone& done);

  // Gives up the stores whose other slices or parts are overdue or whose ranks are gone, or all
  // that wait.
  void CancelExpired(bool all = false);

  // One for each published store, until it has been cascaded.
  InflightTracker& undrained() { return undrained_; }
  Cascade& cascade(Level level) const { return *cascades_[level - 1]; }
  // Slices being copied, and stores that hold room for slices to come.
  size_t size() const;
  Latencies latency() const { return latency_.Read(); }

 private:
  class Slice;
  struct Waiting {
    std::shared_ptr<Store> store;
    uint32_t absent_slices = 0;
    absl::Time deadline;
    FairLimiter::Permit place;
  };
  struct Joined {
    std::shared_ptr<Store> store;
    std::shared_ptr<Reservation> reservation;
  };

  // The number of the attachment, and the generation of the fence.
  using SliceKey = std::pair<uint64_t, uint64_t>;

  absl::Status Continue(std::unique_ptr<EngineBlocks> part, TransferDone& done);
  absl::StatusOr<Joined> Join(const StoreParams& params, const EngineBlocks& blocks,
                              uint32_t slices, const std::string& store_id);
  // The store that waits for slices under this id, or else `own`, which waits from now on.
  absl::StatusOr<std::shared_ptr<Store>> Meet(const Namespace& space, const std::string& store_id,
                                              std::shared_ptr<Store> own);
  std::vector<std::shared_ptr<Store>> WaitingStores() const;

  Hierarchy& hierarchy_;
  FairLimiter waiting_places_;
  FairLimiter chunks_;
  InflightTracker undrained_;
  std::vector<std::unique_ptr<Cascade>> cascades_;
  LatencyHistogram latency_;
  std::atomic<size_t> slices_ = 0;
  mutable Mutex mutex_;
  // A store that was given up stays too, so that its late slices learn of it.
  absl::flat_hash_map<std::pair<NamespaceId, std::string>, Waiting> waiting_
      ABSL_GUARDED_BY(mutex_);
  // The slices that come in parts, from their opening until they end.
  absl::flat_hash_map<SliceKey, std::shared_ptr<Slice>> in_parts_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvloft
