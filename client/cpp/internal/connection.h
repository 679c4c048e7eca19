// A client's connection to the daemon, which survives restarts of the daemon by replacing its
// Session when that breaks. Any thread may call it. Only the application's objects own it, so it is
// never destroyed on one of its own threads.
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

  // Returns the current session, or a new one if that has ended. It does not block, and returns
  // Unavailable if it can tell at once that no daemon listens.
  absl::StatusOr<std::shared_ptr<Session>> session();

  // Runs `call`, and retries it after each error that Recover can repair.
  absl::Status Run(absl::FunctionRef<absl::Status(Session&)> call);
  // Repairs what `error` shows to be broken, and returns whether to retry. Attempts count from 0.
  bool Recover(Session& session, const absl::Status& error, int attempt);
  // Adds the address and the remedy to an error of the connection.
  absl::Status Explain(const absl::Status& error) const;

  // Runs `task` on the one thread that may block on the daemon on behalf of transfers. Returns
  // ResourceExhausted if too many tasks are queued.
  absl::Status Defer(ThreadPool::Task task);

 private:
  void DropSession(const Session& session);

  const Address address_;
  const ConnectOptions options_;
  Poller poller_;
  Mutex mutex_{LockRank::kClientConnection};
  std::shared_ptr<Session> session_ ABSL_GUARDED_BY(mutex_);
  std::atomic<uint32_t> deferred_ = 0;
  ThreadPool worker_{"kvloft-prepare", 1};
};

}  // namespace kvloft::client::internal
