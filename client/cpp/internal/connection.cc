#include "client/cpp/internal/connection.h"

#include <utility>

#include "common/status.h"

namespace kvloft::client::internal {
namespace {

// The first attempt finds that the session is stale, the second follows the reopening of its
// namespaces, and the third uses a new session.
constexpr int kAttempts = 3;

}  // namespace

absl::StatusOr<std::shared_ptr<Session>> Connection::session() {
  MutexLock lock(mutex_);
  if (session_ == nullptr || session_->ended()) {
    session_ = nullptr;
    absl::StatusOr<std::unique_ptr<Channel>> channel =
        Channel::Open(poller_, address_, options_.credentials, timeout());
    if (!channel.ok()) return Explain(channel.status());
    session_ = std::make_shared<Session>(*std::move(channel), address_, options_);
  }
  return session_;
}

void Connection::DropSession(const Session& session) {
  MutexLock lock(mutex_);
  if (session_.get() == &session) session_ = nullptr;
}

absl::Status Connection::Run(absl::FunctionRef<absl::Status(Session&)> call) {
  for (int attempt = 0;; ++attempt) {
    KVLOFT_ASSIGN_OR_RETURN(const std::shared_ptr<Session> current, session());
    const absl::Status status = call(*current);
    if (!Recover(*current, status, attempt)) return Explain(status);
  }
}

bool Connection::Recover(Session& session, const absl::Status& error, int attempt) {
  if (absl::IsNotFound(error) && attempt == 0) {
    // The daemon may only have forgotten an idle namespace. A new session would end the leases and
    // the registrations of other threads.
    session.ClearOpenNamespaces();
  } else if (absl::IsNotFound(error) || absl::IsUnavailable(error)) {
    DropSession(session);
  } else {
    // A machine that went down sends no TCP reset, so a timeout may mean a dead connection. A
    // session without an attachment has no leases or registrations, and is cheap to replace.
    if (absl::IsDeadlineExceeded(error) && !session.attaching()) DropSession(session);
    return false;
  }
  return attempt + 1 < kAttempts;
}

absl::Status Connection::Explain(const absl::Status& error) const {
  if (absl::IsUnavailable(error) || absl::IsNotFound(error)) {
    // gRPC's message describes its attempts to connect, and ends with the system's error.
    absl::string_view cause = error.message();
    if (const size_t last = cause.rfind(": "); last != absl::string_view::npos) {
      if (cause.find("last error") != absl::string_view::npos) cause.remove_prefix(last + 2);
    }
    return absl::UnavailableError(absl::StrCat(
        "cannot reach the daemon at ", address_.target, " (", cause, "); check the address",
        address_.is_unix() ? "" : ", the TLS settings", " and that `kvloft serve` runs"));
  }
  if (absl::IsDeadlineExceeded(error)) {
    return absl::DeadlineExceededError(
        absl::StrCat("the daemon at ", address_.target, " did not answer in time"));
  }
  return error;
}

absl::Status Connection::Defer(ThreadPool::Task task) {
  if (++deferred_ > FencePage::kSlots) {
    --deferred_;
    return absl::ResourceExhaustedError(
        absl::StrCat(FencePage::kSlots, " transfers are waiting to start; wait for one to end"));
  }
  worker_.Post([this, task = std::move(task)]() mutable {
    --deferred_;
    task();
  });
  return absl::OkStatus();
}

}  // namespace kvloft::client::internal
