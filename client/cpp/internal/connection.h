// A client's way to the daemon, across its restarts: it replaces the session when that breaks. Any
// thread may call it. Only the caller's objects own it, so it never dies on one of its own threads.
#pragma once

#include <atomic>
#include <memory>

#include "absl/functional/function_ref.h"
#include "client/cpp/internal/session.h"
#include "common/thread_pool.h"

namespace kvloft::client::internal {

class Connection {
 public:
  Connection(Address address, ConnectOptions options)
      : address_(std::move(address)), options_(std::move(options)) {}

  const Address& address() const { return address_; }
  absl::Duration timeout() const { return options_.timeout; }
  Deadline NewDeadline() const { return Deadline(options_.timeout); }

  // Never waits. Unavailable if it can tell at once that no daemon listens.
  absl::StatusOr<std::shared_ptr<Session>> session();

  // Runs `call`, and again on a repaired session for as long as that may help.
  absl::Status Run(absl::FunctionRef<absl::Status(Session&)> call);
  // Repairs what `error` shows to be broken, and says whether to try again. `attempt` is from 0.
  bool Recover(Session& session, const absl::Status& error, int attempt);
  // Adds the address and the remedy to an error of the connection.
  absl::Status Explain(const absl::Status& error) const;

  // Runs `task` on the one thread that may wait for the daemon on behalf of transfers.
  // ResourceExhausted if too many are waiting for it.
  absl::Status Defer(ThreadPool::Task task);

 private:
  void Retire(const Session& session);

  const Address address_;
  const ConnectOptions options_;
  Poller poller_;
  Mutex mutex_;
  std::shared_ptr<Session> session_ ABSL_GUARDED_BY(mutex_);
  std::atomic<uint32_t> deferred_ = 0;
  ThreadPool worker_{"kvloft-prepare", 1};
};

}  // namespace kvloft::client::internal
