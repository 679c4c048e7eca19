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
#include "server/tiers/peer/greeting.h"
#include "server/tiers/peer/peer_link.h"
#include "server/tiers/peer/resolver.h"

namespace kvloft {

class Membership {
 public:
  struct Summary {
    size_t peers = 0;  // Without this daemon, and with each of the others once.
    size_t up = 0;
    absl::Status trouble;  // With one that is not up, or with a name.
  };

  // Each target is HOST:PORT.
  Membership(OutgoingCalls& calls, const std::vector<std::string>& targets, LinkOptions options);
  // Closes `calls`.
  ~Membership();

  std::vector<std::shared_ptr<PeerLink>> Up() const;
  Summary Summarise() const;

  // As a Tier's: the groups that it has been told or has heard of, and each peer's address.
  std::vector<PlaceReport> Places() const;
  // The daemon's list, which has its groups and what each address is owed.
  void SetPlaces(std::shared_ptr<const PlaceList> places);
  // Names the peers that have not received what they are owed.
  absl::Status CheckAllAreTold() const;
  // Runs `done` on its thread, once a greeting with all that is known now has reached each peer or
  // has failed. With false if `limit` passes first, or if the roster ends.
  void WhenInStep(absl::Duration limit, absl::AnyInvocable<void(bool)> done);

 private:
  struct Member {
    std::shared_ptr<PeerLink> link;
    std::string dns_name;  // Empty for an address in the settings.
    bool greeting = false;
    std::optional<absl::Time> last_greeted;  // When it ended.
    absl::Time last_heard;                   // Or when it joined.
    uint64_t tried_version = 0;
    std::shared_ptr<const PurgeLedger> received;  // The last that it was owed, and has been told.
    std::optional<Greeting> answer;               // To the last greeting, if that succeeded.
    bool duplicate = false;                       // Of this daemon, or of another member.
  };
  // What one greeting tells.
  struct Attempt {
    uint64_t version;
    std::shared_ptr<const SentGroups> groups;
    std::shared_ptr<const PurgeLedger> owed;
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
  void Greeted(const std::shared_ptr<PeerLink>& link, const Attempt& attempt,
               absl::StatusOr<Greeting> greeting);
  void Hear(const PeerPurges& told, const std::string& address);
  bool IsOwedByName(const std::string& dns_name) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Null if it is nothing.
  std::shared_ptr<const PurgeLedger> OwedTo(const Member& member) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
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
  std::vector<std::string> unresolved_ ABSL_GUARDED_BY(mutex_);  // Names without addresses.
  std::shared_ptr<const PlaceList> places_ ABSL_GUARDED_BY(mutex_);
  // It has had the list. A greeting before that would take old peers for strangers.
  bool introduced_ ABSL_GUARDED_BY(mutex_) = false;
  std::shared_ptr<const SentGroups> groups_ ABSL_GUARDED_BY(mutex_);
  std::string last_teller_ ABSL_GUARDED_BY(mutex_);  // The address that brought the latest news.
  uint64_t version_ ABSL_GUARDED_BY(mutex_) = 0;     // Rises when there is more to tell.
  std::vector<Waiter> waiters_ ABSL_GUARDED_BY(mutex_);
  std::thread thread_;
};

}  // namespace kvloft
