// The state behind the public Memory, Hit and Transfer. Any thread may call it. Each handle
// declares its connection first, so that the connection outlives the other members.
#pragma once

#include <atomic>
#include <memory>
#include <utility>

#include "client/cpp/internal/connection.h"
#include "client/cpp/internal/pending_transfer.h"
#include "client/cpp/internal/registration.h"
#include "common/id.h"

namespace kvloft::client::internal {

struct MemoryHandle {
  std::shared_ptr<Connection> connection;
  std::shared_ptr<Registration> registration;
};

class LeaseHandle {
 public:
  LeaseHandle(std::shared_ptr<Connection> connection, LeaseId id)
      : connection_(std::move(connection)), id_(id) {}
  ~LeaseHandle() {
    if (released_) return;
    const absl::StatusOr<std::shared_ptr<Session>> session = connection_->session();
    if (session.ok()) (*session)->channel().Send(Request(), connection_->NewDeadline());
  }

  LeaseId id() const { return id_; }

  absl::Status Release() {
    const Deadline deadline = connection_->NewDeadline();
    absl::Status status = connection_->Run(
        [&](Session& session) { return session.channel().Call(Request(), deadline).status(); });
    released_ = status.ok();
    return status;
  }

 private:
  v1::ReleaseRequest Request() const {
    v1::ReleaseRequest request;
    request.set_lease(std::string(id_.view()));
    return request;
  }

  const std::shared_ptr<Connection> connection_;
  const LeaseId id_;
  std::atomic<bool> released_ = false;
};

struct TransferHandle {
  // The library's threads may hold `pending` for longer than this handle. They do not use the
  // connection once the transfer has ended, so it is ended here.
  ~TransferHandle() {
    pending->Cancel();
    pending->Wait().IgnoreError();
  }

  std::shared_ptr<Connection> connection;
  std::shared_ptr<LeaseHandle> lease;
  std::shared_ptr<PendingTransfer> pending;
};

}  // namespace kvloft::client::internal
