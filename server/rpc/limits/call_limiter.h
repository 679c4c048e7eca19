// Tells who makes a gRPC call, and bounds what each tenant's calls hold. Any thread may call it.
#pragma once

#include <google/protobuf/message.h>
#include <grpcpp/server_context.h>

#include <cstddef>
#include <cstdint>

#include "absl/status/statusor.h"
#include "common/fair_limiter.h"
#include "server/access/authenticator.h"
#include "server/access/caller.h"
#include "server/rpc/net/connections.h"

namespace kvloft {

class CallLimiter {
 public:
  static constexpr int kMaxStreams = 128;
  // What each message is charged beside its own bytes.
  static constexpr size_t kCallOverheadBytes = 16384;

  // A call that keeps one of gRPC's threads.
  struct Stream {
    Caller caller;
    FairLimiter::Permit permit;
  };

  // A process has one at a time, from before its server is built until that is gone.
  // Both limits are shared out among the tenants. The second is for unfinished calls.
  CallLimiter(const Authenticator& authenticator, const Connections& connections,
              uint64_t stream_limit, uint64_t message_limit_bytes);

  uint64_t message_limit_bytes() const { return message_limit_bytes_; }

  absl::StatusOr<Caller> Identify(const grpc::ServerContext& context) const;
  // For the thread that serves the call. It was decided before the handler began, and the place is
  // kept until gRPC has sent the answer.
  absl::StatusOr<Stream> AdmitStream(const grpc::ServerContext& context);
  // Keep the result for as long as the message.
  absl::StatusOr<FairLimiter::Permit> AdmitMessage(const Caller& caller,
                                                   const google::protobuf::Message& message);

 private:
  const Authenticator& authenticator_;
  const Connections& connections_;
  const uint64_t message_limit_bytes_;
  FairLimiter streams_;
  FairLimiter message_bytes_;
};

}  // namespace kvloft
