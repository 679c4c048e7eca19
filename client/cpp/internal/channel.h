// Makes the library's gRPC calls, either blocking or through one completion queue. No other part of
// the library includes gRPC. Any thread may call it.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "client/cpp/internal/deadline.h"
#include "common/address.h"
#include "common/credentials.h"
#include "kvloft/v1/kvloft.pb.h"

namespace kvloft::client::internal {

// Runs the completion queue of a client's channels on one thread. Their callbacks run on that
// thread, and must not block.
class Poller {
 public:
  struct Queue;

  Poller();
  // Cancels the calls under way and waits for their callbacks, so a callback must not destroy it.
  ~Poller();

 private:
  friend class Channel;
  const std::unique_ptr<Queue> queue_;
};

// Cancels a call. It does nothing if the call has ended.
using CancelCall = std::function<void()>;

struct TransferAnswer {
  uint32_t count = 0;
  std::string reason;
  std::vector<std::string> origins;
};
using OnAnswer = absl::AnyInvocable<void(absl::StatusOr<TransferAnswer>)>;

// One connection to the daemon. It shares no gRPC subchannel with other channels, so a new channel
// connects at once and does not inherit the reconnection backoff of an old one. Every failure of
// the connection is reported as Unavailable.
class Channel {
 public:
  // Does not block. A connection that accepts no bytes for `timeout` counts as failed.
  static absl::StatusOr<std::unique_ptr<Channel>> Open(Poller& poller, const Address& address,
                                                       const Credentials& credentials,
                                                       absl::Duration timeout);
  ~Channel();

  // Returns the bearer token that each call carries, or an empty string.
  std::string Token();

  absl::StatusOr<v1::OpenNamespaceResponse> Call(const v1::OpenNamespaceRequest&, Deadline);
  absl::StatusOr<v1::RegisterMemoryResponse> Call(const v1::RegisterMemoryRequest&, Deadline);
  absl::StatusOr<v1::UnregisterMemoryResponse> Call(const v1::UnregisterMemoryRequest&, Deadline);
  absl::StatusOr<v1::LookupResponse> Call(const v1::LookupRequest&, Deadline);
  absl::StatusOr<v1::ReleaseResponse> Call(const v1::ReleaseRequest&, Deadline);
  absl::StatusOr<v1::ReportEngineCacheResponse> Call(const v1::ReportEngineCacheRequest&, Deadline);
  absl::StatusOr<v1::StatusResponse> Call(const v1::StatusRequest&, Deadline);
  absl::StatusOr<v1::DrainResponse> Call(const v1::DrainRequest&, Deadline);
  absl::StatusOr<v1::PurgeResponse> Call(const v1::PurgeRequest&, Deadline);
  absl::StatusOr<v1::RetireResponse> Call(const v1::RetireRequest&, Deadline);

  absl::StatusOr<v1::PutResponse> Put(v1::PutRequest first, absl::Span<const std::string> chunks,
                                      Deadline deadline);
  absl::Status Get(const v1::GetRequest& request, Deadline deadline,
                   absl::FunctionRef<void(absl::string_view)> on_data);

  // Opens the Attach stream. `on_event` runs with the daemon's response, if one comes, and then
  // once with the error that ended the stream.
  CancelCall Attach(const v1::AttachRequest& request,
                    absl::AnyInvocable<void(absl::StatusOr<v1::AttachResponse>)> on_event);
  CancelCall Start(const v1::LoadRequest& request, Deadline deadline, OnAnswer on_answer);
  CancelCall Start(const v1::StoreRequest& request, Deadline deadline, OnAnswer on_answer);
  // These start the call and ignore its result.
  void Send(const v1::ReleaseRequest& request, Deadline deadline);
  void Send(const v1::UnregisterMemoryRequest& request, Deadline deadline);

 private:
  struct Impl;

  explicit Channel(std::unique_ptr<Impl> impl);

  const std::unique_ptr<Impl> impl_;
};

}  // namespace kvloft::client::internal
