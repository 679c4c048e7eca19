// The state machine of one load or store. It waits until the blocks are ready, registers the memory
// again if the daemon has restarted, and sends the request with a fence ticket. However the
// transfer ends, it revokes the ticket before it gives the blocks back. Any thread may call it.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "client/cpp/internal/connection.h"
#include "client/cpp/internal/registration.h"

namespace kvloft::client::internal {

// The payload that marks the error of a claimed load.
inline constexpr char kStillClaimedPayload[] = "kvloft/still-claimed";

class PendingTransfer : public std::enable_shared_from_this<PendingTransfer> {
 public:
  // Send fills in the attachment, the memory and the fence, since they differ between sessions.
  using Request = std::variant<v1::LoadRequest, v1::StoreRequest>;

  // `connection` must live until the transfer has ended.
  PendingTransfer(Connection& connection, std::shared_ptr<Registration> registration,
                  Request request, Ready ready);

  // Call exactly one of these, once. Neither blocks.
  void Start();
  void EndWithoutSending(absl::StatusOr<TransferAnswer> outcome);

  // These implement the methods of Transfer.
  absl::StatusOr<uint32_t> Wait();
  bool Done();
  void Cancel();
  std::string reason();
  std::vector<std::string> origins();
  bool WaitUntilBlocksFree(Deadline limit);

 private:
  void Defer() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Prepare();
  bool CheckReadyOrRequeue();
  void Send(const std::shared_ptr<Session>& session, const Binding& binding)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void HandleAnswer(Session& session, absl::StatusOr<TransferAnswer> answer)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void End(absl::StatusOr<TransferAnswer> outcome) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Returns whether the transfer has ended, and first ends it if its deadline has passed.
  bool Ended() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Revokes the fence ticket, and returns whether the daemon can no longer write to the blocks.
  bool Revoke() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Connection& connection_;
  const std::shared_ptr<Registration> registration_;
  const Deadline deadline_;
  Mutex mutex_{LockRank::kClientTransfer};
  CondVar ended_;
  Request request_ ABSL_GUARDED_BY(mutex_);
  // It is called under the lock, so that it cannot be running once the transfer has ended.
  Ready ready_ ABSL_GUARDED_BY(mutex_);
  int attempt_ ABSL_GUARDED_BY(mutex_) = 0;
  CancelCall cancel_call_ ABSL_GUARDED_BY(mutex_);
  // The ticket is held for as long as the daemon may touch the blocks.
  std::optional<FenceTicket> ticket_ ABSL_GUARDED_BY(mutex_);
  std::optional<absl::StatusOr<TransferAnswer>> outcome_ ABSL_GUARDED_BY(mutex_);
  Deadline claim_grace_ ABSL_GUARDED_BY(mutex_){absl::ZeroDuration()};
};

}  // namespace kvloft::client::internal
