// Serves Put and Get, whose chunks travel inside the messages. They are moved to and from the cache
// one batch at a time. Each call blocks its thread until it ends. Any thread that may block may
// call it.
#pragma once

#include <cstdint>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/fair_limiter.h"
#include "kvloft/v1/kvloft.pb.h"
#include "server/cache/cache.h"
#include "server/rpc/limits/buffer_budget.h"
#include "server/rpc/limits/waiting_room.h"

namespace kvloft {

class InlineTransfers {
 public:
  // Returns the time until the call's deadline, and zero or less once the call has been cancelled.
  using TimeLeft = absl::FunctionRef<absl::Duration()>;
  // Each returns false when the stream has ended.
  using Read = absl::FunctionRef<bool(v1::PutRequest&)>;
  using Write = absl::FunctionRef<bool(const v1::GetResponse&)>;

  // Only as many Puts read at once as have their messages fit in `message_limit_bytes`. The others
  // wait.
  InlineTransfers(Cache& cache, uint64_t message_limit_bytes);

  absl::StatusOr<TransferResult> Put(const std::string& tenant, Read read, TimeLeft time_left);
  absl::Status Get(const std::string& tenant, const v1::GetRequest& request, Write write,
                   TimeLeft time_left);

 private:
  Cache& cache_;
  BufferBudget buffers_;
  FairLimiter readers_;
  WaitingRoom waiting_to_read_;
};

}  // namespace kvloft
