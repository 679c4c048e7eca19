// Who the peers are. A thread of its own follows their DNS names and greets each peer every second,
// which finds out who is up and carries purges both ways. Any thread may call it.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "common/clock.h"
#include "common/mutex.h"
#include "server/tiers/peer/peer_link.h"
#include "server/tiers/peer/resolver.h"

namespace kvloft {

class Roster {
 public:
  struct Summary {
    size_t peers = 0;  // Without this daemon, and with each of the others once.
    size_t up = 0;
    absl::Status trouble;  // With one that is not up, or with a name.
  };

  // Each target is HOST:PORT.
  Roster(OutgoingCalls& calls, const std::vector<std::string>& targets, LinkOptions options);
  // Closes `calls`.
  ~Roster();

  std::vector<std::shared_ptr<PeerLink>> Up() const;
  Summary Summarise() const;

  // All that it has been told or has heard.
  std::shared_ptr<const PurgeLedger> Purges() const;
  void AddPurges(const PurgeLedger& purges);
  // Runs `done` on its thread, once every peer has been greeted and each that is up has the purges
  // known now. With false if `limit` passes first, or if the roster ends.
  void WhenInStep(absl::Duration limit, absl::AnyInvocable<void(bool)> done);

 private:
  struct Member {
    std::shared_ptr<PeerLink> link;
    bool greeting = false;
    std::optional<absl::Time> last_greeted;  // When it ended.
    absl::Time last_heard;                   // Or when it joined.
    // From the last greeting, if that succeeded.
    std::optional<DaemonId> daemon;
    std::string purges_digest;
    uint64_t told_version = 0;
    bool duplicate = false;  // Of this daemon, or of another member.
  };
  struct Waiter {
    uint64_t version;
    absl::Time deadline;
    absl::AnyInvocable<void(bool)> done;
  };

  void Run();
  void FollowNames();
  void GreetThoseDue();
  bool IsDue(const Member& member) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Greeted(const std::shared_ptr<PeerLink>& link, uint64_t version,
               const absl::StatusOr<Greeting>& greeting);
  void AnswerWaiters();
  bool InStep(uint64_t version) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Wake() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  OutgoingCalls& calls_;
  const LinkOptions options_;
  const SteadyClock clock_;
  const std::deque<Resolver> resolvers_;

  mutable Mutex mutex_;
  CondVar wake_;
  bool woken_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::map<std::string, Member> members_ ABSL_GUARDED_BY(mutex_);  // By address.
  bool resolved_ ABSL_GUARDED_BY(mutex_) = false;                  // Every name has had an answer.
  absl::Status name_trouble_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<const SentLedger> purges_ ABSL_GUARDED_BY(mutex_);
  uint64_t version_ ABSL_GUARDED_BY(mutex_) = 0;  // Counts their changes.
  std::vector<Waiter> waiters_ ABSL_GUARDED_BY(mutex_);
  std::thread thread_;
};

}  // namespace kvloft
