// A client's state with one daemon process: a channel, an attachment, its fence page and the open
// namespaces. All but the channel are created at first use. Any thread may call it.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "client/cpp/internal/channel.h"
#include "client/cpp/internal/fence.h"
#include "client/cpp/options.h"
#include "common/address.h"
#include "common/descriptor_passing.h"
#include "common/mutex.h"

namespace kvloft::client::internal {

// A namespace's id survives a restart of the daemon, but the namespace must be opened again.
struct OpenedNamespace {
  v1::OpenNamespaceRequest request;
  std::string id;
};

class Session : public std::enable_shared_from_this<Session> {
 public:
  // `address` and `options` must outlive it.
  Session(std::unique_ptr<Channel> channel, const Address& address, const ConnectOptions& options);
  // Ends the attachment, and with it the leases and the registrations.
  ~Session();

  Channel& channel() { return *channel_; }
  // Whether it has asked for an attachment, and whether the daemon has since ended or refused that.
  bool attaching() const;
  bool ended() const;

  // Each of these calls the daemon only the first time.
  absl::StatusOr<std::string> Attach(Deadline deadline);
  absl::StatusOr<std::shared_ptr<Fence>> OpenFence(Deadline deadline);
  absl::Status EnsureOpen(const OpenedNamespace& opened, Deadline deadline);
  // Makes EnsureOpen call the daemon again, which may have evicted an idle namespace.
  void ClearOpenNamespaces();

  // Registers memory and returns its id. It uses the descriptor socket if there are descriptors.
  absl::StatusOr<uint64_t> Register(const v1::RegisterMemoryRequest& request,
                                    absl::Span<const int> descriptors, Deadline deadline);

 private:
  // Shared with the stream's callback, which must not keep the session alive.
  struct Attachment {
    Mutex mutex{LockRank::kClientAttachment};
    CondVar changed;
    CancelCall cancel ABSL_GUARDED_BY(mutex);
    std::string id ABSL_GUARDED_BY(mutex);
    absl::Status end ABSL_GUARDED_BY(mutex);
  };

  CancelCall StartAttaching();

  const Address& address_;
  const ConnectOptions& options_;
  const std::unique_ptr<Channel> channel_;
  const std::shared_ptr<Attachment> attachment_ = std::make_shared<Attachment>();
  Mutex mutex_;
  std::shared_ptr<Fence> fence_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_set<std::string> open_namespaces_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvloft::client::internal
