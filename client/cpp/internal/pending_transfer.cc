#include "client/cpp/internal/pending_transfer.h"

#include <algorithm>
#include <utility>

#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

namespace kvloft::client::internal {
namespace {

// How long Wait polls for a claim to end. Within this time a running daemon finishes the batch that
// it has claimed, and a killed one exits.
constexpr absl::Duration kClaimGrace = absl::Milliseconds(250);
// Neither a claim nor a caller's `ready` can wake a thread, so both are polled.
constexpr absl::Duration kClaimPollInterval = absl::Milliseconds(1);
constexpr absl::Duration kReadyPollInterval = absl::Microseconds(50);

absl::Status StillClaimed(const absl::Status& cause) {
  absl::Status status = absl::AbortedError(
      absl::StrCat("the daemon stopped in the middle of a load and may still write into its "
                   "blocks; keep them out of use until WaitUntilBlocksFree (",
                   cause.message(), ")"));
  status.SetPayload(kStillClaimedPayload, absl::Cord());
  return status;
}

}  // namespace

PendingTransfer::PendingTransfer(Connection& connection, std::shared_ptr<Registration> registration,
                                 Request request, Ready ready)
    : connection_(connection),
      registration_(std::move(registration)),
      deadline_(connection.NewDeadline()),
      request_(std::move(request)),
      ready_(std::move(ready)) {}

void PendingTransfer::Start() {
  const absl::StatusOr<std::shared_ptr<Session>> session = connection_.session();
  if (!session.ok()) return EndWithoutSending(session.status());
  const std::optional<Binding> binding = registration_->FindBinding(*session);
  MutexLock lock(mutex_);
  if (binding && !ready_) {
    Send(*session, *binding);
  } else {
    Defer();
  }
}

void PendingTransfer::EndWithoutSending(absl::StatusOr<TransferAnswer> outcome) {
  MutexLock lock(mutex_);
  if (!outcome_) End(std::move(outcome));
}

void PendingTransfer::Defer() {
  const absl::Status status = connection_.Defer([self = shared_from_this()] { self->Prepare(); });
  if (!status.ok()) End(status);
}

// Returns whether to send now. If the blocks are not ready, the transfer queues up again behind the
// others.
bool PendingTransfer::CheckReadyOrRequeue() {
  {
    MutexLock lock(mutex_);
    if (Ended()) return false;
    if (ready_ && ready_()) ready_ = nullptr;
    if (!ready_) return true;
    Defer();
  }
  absl::SleepFor(kReadyPollInterval);
  return false;
}

void PendingTransfer::Prepare() {
  if (!CheckReadyOrRequeue()) return;
  const absl::StatusOr<std::shared_ptr<Session>> session = connection_.session();
  if (!session.ok()) return EndWithoutSending(session.status());
  const absl::StatusOr<Binding> binding = registration_->Bind(*session, deadline_);
  MutexLock lock(mutex_);
  if (Ended()) return;
  if (binding.ok()) {
    Send(*session, *binding);
  } else {
    HandleAnswer(**session, binding.status());
  }
}

void PendingTransfer::Send(const std::shared_ptr<Session>& session, const Binding& binding) {
  absl::StatusOr<FenceTicket> issued = FenceTicket::Issue(binding.fence);
  if (!issued.ok()) return End(issued.status());
  const FenceTicket& ticket = ticket_.emplace(*std::move(issued));
  OnAnswer on_answer = [self = shared_from_this(), session](absl::StatusOr<TransferAnswer> answer) {
    MutexLock lock(self->mutex_);
    if (!self->outcome_) self->HandleAnswer(*session, std::move(answer));
  };
  cancel_call_ = std::visit(
      [&](auto& request) {
        request.set_attachment(binding.attachment);
        request.set_memory(binding.memory);
        request.mutable_fence()->set_slot(ticket.slot());
        request.mutable_fence()->set_generation(ticket.generation());
        return session->channel().Start(request, deadline_, std::move(on_answer));
      },
      request_);
}

void PendingTransfer::HandleAnswer(Session& session, absl::StatusOr<TransferAnswer> answer) {
  cancel_call_ = nullptr;
  if (answer.ok()) {
    ticket_.reset();
    return End(std::move(answer));
  }
  // The error may come from gRPC while the daemon is still copying, so the ticket is always
  // revoked.
  const bool blocks_free = Revoke();
  if (connection_.Recover(session, answer.status(), attempt_++) && blocks_free) return Defer();
  End(connection_.Explain(answer.status()));
}

void PendingTransfer::End(absl::StatusOr<TransferAnswer> outcome) {
  Revoke();
  if (cancel_call_) std::exchange(cancel_call_, nullptr)();
  ready_ = nullptr;
  outcome_ = std::move(outcome);
  claim_grace_ = Deadline(kClaimGrace);
  ended_.SignalAll();
}

bool PendingTransfer::Ended() {
  if (!outcome_ && deadline_.passed()) {
    End(ready_ ? absl::DeadlineExceededError("the blocks did not become ready in time")
               : connection_.Explain(absl::DeadlineExceededError("")));
  }
  return outcome_.has_value();
}

bool PendingTransfer::Revoke() {
  // A store only reads the blocks, and is not published once it is revoked.
  if (ticket_ && (ticket_->Revoke() || std::holds_alternative<v1::StoreRequest>(request_))) {
    ticket_.reset();
  }
  return !ticket_;
}

absl::StatusOr<uint32_t> PendingTransfer::Wait() {
  MutexLock lock(mutex_);
  while (!Ended()) ended_.WaitFor(mutex_, deadline_.left());
  while (!Revoke()) {
    if (claim_grace_.passed()) return StillClaimed(outcome_->status());
    ended_.WaitFor(mutex_, kClaimPollInterval);
  }
  if (!outcome_->ok()) return outcome_->status();
  return (*outcome_)->count;
}

bool PendingTransfer::Done() {
  MutexLock lock(mutex_);
  return Ended() && (Revoke() || claim_grace_.passed());
}

void PendingTransfer::Cancel() {
  MutexLock lock(mutex_);
  if (!outcome_) End(absl::CancelledError("the transfer was cancelled"));
}

std::string PendingTransfer::reason() {
  MutexLock lock(mutex_);
  if (!outcome_) return "";
  return outcome_->ok() ? (*outcome_)->reason : std::string(outcome_->status().message());
}

std::vector<std::string> PendingTransfer::origins() {
  MutexLock lock(mutex_);
  return outcome_ && outcome_->ok() ? (*outcome_)->origins : std::vector<std::string>();
}

bool PendingTransfer::WaitUntilBlocksFree(Deadline limit) {
  MutexLock lock(mutex_);
  while (!Ended() || !Revoke()) {
    if (limit.passed()) return false;
    ended_.WaitFor(mutex_,
                   std::min(limit.left(), outcome_ ? kClaimPollInterval : deadline_.left()));
  }
  return true;
}

}  // namespace kvloft::client::internal
