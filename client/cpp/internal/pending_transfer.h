// The life of one load or store: wait until the blocks are ready, register again if the daemon has
// restarted, send, and fence the daemon off if no answer comes. Any thread may call it.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <variant>

#include "client/cpp/internal/connection.h"
#include "client/cpp/internal/registration.h"

namespace kvloft::client::internal {

// The payload that marks the error of a claimed load.
inline constexpr char kStillClaimedPayload[] = "kvloft/still-claimed";

class PendingTransfer : public std::enable_shared_from_this<PendingTransfer> {
 public:
  // Without its attachment, memory and fence, which belong to a session.
  using Request = std::variant<v1::LoadRequest, v1::StoreRequest>;

  // `connection` must live until the transfer has ended.
  PendingTransfer(Connection& connection, std::shared_ptr<Registration> registration,
                  Request request, Ready ready);

  // Call one of these, once. Neither waits.
  void Start();
  void EndUnsent(absl::StatusOr<TransferAnswer> outcome);

  // As in Transfer.
  absl::StatusOr<uint32_t> Wait();
  bool Done();
  void Cancel();
  std::string reason();
  bool WaitUntilBlocksFree(Deadline limit);

 private:
  void Defer() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Prepare();
  bool ReadyToSend();
  void Send(const std::shared_ptr<Session>& session, const Binding& binding)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Answered(Session& session, absl::StatusOr<TransferAnswer> answer)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void End(absl::StatusOr<TransferAnswer> outcome) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Ends the transfer first if its deadline has passed.
  bool Ended() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Returns whether the blocks are free.
  bool Revoke() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Connection& connection_;
  const std::shared_ptr<Registration> registration_;
  const Deadline deadline_;
  Mutex mutex_;
  CondVar ended_;
  Request request_ ABSL_GUARDED_BY(mutex_);
  // Runs under the lock, so that it cannot be running once the transfer has ended.
  Ready ready_ ABSL_GUARDED_BY(mutex_);
  int attempt_ ABSL_GUARDED_BY(mutex_) = 0;
  CancelCall cancel_call_ ABSL_GUARDED_BY(mutex_);
  // Held for as long as the daemon may touch the blocks.
  std::optional<FenceTicket> ticket_ ABSL_GUARDED_BY(mutex_);
  std::optional<absl::StatusOr<TransferAnswer>> outcome_ ABSL_GUARDED_BY(mutex_);
  Deadline claim_grace_ ABSL_GUARDED_BY(mutex_){absl::ZeroDuration()};
};

}  // namespace kvloft::client::internal
