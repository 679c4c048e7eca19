// Serves Admin.WatchEvents and Admin.Locate.
//
// One thread sends the events of every watch, with at most one message in flight for each. It
// polls, so a store never has to wake it. A client that stops reading occupies no thread, and its
// watch is ended after StallWatch::kLimit.
#pragma once

#include <memory>
#include <thread>
#include <vector>

#include "common/clock.h"
#include "common/mutex.h"
#include "kvloft/v1/kvloft.grpc.pb.h"
#include "server/cache/cache.h"
#include "server/rpc/call_queue.h"

namespace kvloft {

using QueuedAdminService = v1::Admin::WithAsyncMethod_Status<
    v1::Admin::WithAsyncMethod_WatchEvents<v1::Admin::WithAsyncMethod_Locate<v1::Admin::Service>>>;

class EventService {
 public:
  EventService(Cache& cache, const CallLimiter& call_limiter);
  // The queue must have been closed.
  ~EventService();

  // Call it once the server has started.
  void ServeOn(CallQueue& queue, QueuedAdminService& service);

 private:
  struct Watch;

  void AwaitWatch(CallQueue& queue, QueuedAdminService& service);
  void Begin(const std::shared_ptr<Watch>& watch);
  void Run();
  bool Advance(const std::shared_ptr<Watch>& watch);
  absl::StatusOr<EventBatch> NextBatch(Watch& watch);
  bool SendNext(const std::shared_ptr<Watch>& watch);
  void Wake();

  Cache& cache_;
  const CallLimiter& call_limiter_;
  const SteadyClock clock_;
  Mutex mutex_;
  CondVar woken_;
  std::vector<std::shared_ptr<Watch>> arrivals_ ABSL_GUARDED_BY(mutex_);
  bool wake_requested_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace kvloft
