// One address of one peer, with a deadline, a queue and a circuit breaker of its own, so that a
// peer that hangs hides no other. Any thread may call it. Callbacks run on another, with no lock
// held.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "common/clock.h"
#include "common/credentials.h"
#include "common/mutex.h"
#include "server/tiers/peer/answers.h"
#include "server/tiers/peer/wire.h"

namespace kvloft {

class OutgoingCalls;
namespace v1 {
class GreetRequest;
class GreetResponse;
}  // namespace v1

struct LinkOptions {
  Credentials credentials;
  absl::Duration lookup_timeout;
  absl::Duration timeout;  // Of a greeting, and of each 16 MiB of a read.
};

class PeerLink : public std::enable_shared_from_this<PeerLink> {
 public:
  // `address` is IP:PORT. It begins as down.
  PeerLink(OutgoingCalls& calls, std::string address, LinkOptions options);

  const std::string& address() const { return address_; }
  // Whether it may be asked and read from.
  bool up() const { return up_; }
  // Why it last went down, or failed to come up. OK while it is up.
  absl::Status failure() const;
  // A peer that greets well but fails other calls is left alone for ever longer.
  bool resting() const;

  // Connects afresh after a failure, which reads the credentials' files. One at a time.
  void Greet(const v1::GreetRequest& request,
             absl::AnyInvocable<void(const absl::Status&, const v1::GreetResponse&)> done);
  // After a greeting that has succeeded.
  void BringUp();
  // Fails the reads that wait, and hangs up.
  void TakeDown(const absl::Status& why);

  // `packed_ids` are ChunkIds.
  void Find(const std::string& packed_ids,
            absl::AnyInvocable<void(absl::StatusOr<FindResult>)> done);
  // Reads that wait together go in one call.
  void Read(PeerRead read);

 private:
  struct Connection;
  using ConnectionPtr = std::shared_ptr<Connection>;
  class ReadCall;

  absl::StatusOr<ConnectionPtr> Connect();
  void NoteFind(const ConnectionPtr& connection, const absl::Status& status);
  void NoteFailure(const ConnectionPtr& connection, const absl::Status& status);
  void Drop(const absl::Status& why) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void PumpSoon() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Pump();
  std::vector<PeerRead> TakeBatch() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  OutgoingCalls& calls_;
  const std::string address_;
  const LinkOptions options_;
  const SteadyClock clock_;
  std::atomic<bool> up_ = false;  // Changes under the lock.

  mutable Mutex mutex_;
  ConnectionPtr connection_ ABSL_GUARDED_BY(mutex_);  // Not null while it is up.
  absl::Status failure_ ABSL_GUARDED_BY(mutex_) = absl::UnavailableError("it has not answered yet");
  int late_finds_ ABSL_GUARDED_BY(mutex_) = 0;  // In a row.
  absl::Duration rest_ ABSL_GUARDED_BY(mutex_);
  absl::Time rest_end_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  std::deque<PeerRead> waiting_ ABSL_GUARDED_BY(mutex_);
  int read_calls_ ABSL_GUARDED_BY(mutex_) = 0;
  bool pump_posted_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace kvloft
