#include "server/tiers/peer/roster.h"

#include <pthread.h>

#include <algorithm>
#include <utility>

#include "common/status.h"
#include "server/tiers/peer/outgoing_calls.h"

namespace kvloft {
namespace {

constexpr size_t kMaxPeers = 256;
constexpr absl::Duration kStepInterval = absl::Milliseconds(100);
constexpr absl::Duration kGreetingInterval = absl::Seconds(1);
// A peer that has just gone or come is likely to be starting, so it is tried at every step.
constexpr absl::Duration kEagerFor = absl::Seconds(10);

}  // namespace

Roster::Roster(OutgoingCalls& calls, const std::vector<std::string>& targets, LinkOptions options)
    : calls_(calls),
      options_(std::move(options)),
      resolvers_(targets.begin(), targets.end()),
      purges_(std::make_shared<SentLedger>(std::make_shared<PurgeLedger>())),
      thread_(&Roster::Run, this) {}

Roster::~Roster() {
  {
    MutexLock lock(mutex_);
    stopping_ = true;
    Wake();
  }
  thread_.join();
  for (const auto& link : Up()) link->TakeDown(absl::CancelledError("the daemon is stopping"));
  calls_.Close();
  AnswerWaiters();
}

std::vector<std::shared_ptr<PeerLink>> Roster::Up() const {
  std::vector<std::shared_ptr<PeerLink>> links;
  MutexLock lock(mutex_);
  for (const auto& [address, member] : members_) {
    if (member.link->up()) links.push_back(member.link);
  }
  return links;
}

Roster::Summary Roster::Summarise() const {
  MutexLock lock(mutex_);
  Summary summary{.trouble = name_trouble_};
  for (const auto& [address, member] : members_) {
    if (member.duplicate) continue;
    const absl::Status failure = member.link->failure();
    ++summary.peers;
    if (failure.ok()) ++summary.up;
    summary.trouble.Update(WithContext(address, failure));
  }
  return summary;
}

std::shared_ptr<const PurgeLedger> Roster::Purges() const {
  MutexLock lock(mutex_);
  return purges_->ledger;
}

// Merges outside the lock, which lookups take.
void Roster::AddPurges(const PurgeLedger& purges) {
  while (true) {
    const std::shared_ptr<const PurgeLedger> known = Purges();
    const auto merged = std::make_shared<PurgeLedger>(*known);
    if (!merged->Merge(purges)) return;
    auto sent = std::make_shared<SentLedger>(merged);
    MutexLock lock(mutex_);
    if (purges_->ledger != known) continue;
    purges_ = std::move(sent);
    ++version_;
    return Wake();
  }
}

void Roster::WhenInStep(absl::Duration limit, absl::AnyInvocable<void(bool)> done) {
  MutexLock lock(mutex_);
  waiters_.push_back({version_, clock_.Now() + limit, std::move(done)});
  Wake();
}

void Roster::Wake() {
  woken_ = true;
  wake_.Signal();
}

void Roster::Run() {
  pthread_setname_np(pthread_self(), "kvloft-roster");
  while (true) {
    calls_.RefreshToken();
    FollowNames();
    GreetThoseDue();
    AnswerWaiters();
    MutexLock lock(mutex_);
    if (!woken_) wake_.WaitFor(mutex_, kStepInterval);
    woken_ = false;
    if (stopping_) return;
  }
}

void Roster::FollowNames() {
  std::map<std::string, const Resolver*> wanted;
  absl::Status trouble;
  bool resolved = true;
  for (const Resolver& resolver : resolvers_) {
    const std::optional<Resolver::Addresses> addresses = resolver.Current();
    resolved = resolved && addresses;
    trouble.Update(addresses ? addresses->status()
                             : absl::UnavailableError("no answer yet for " + resolver.dns_name()));
    if (!addresses || !addresses->ok()) continue;
    for (const std::string& address : **addresses) {
      if (wanted.size() < kMaxPeers) wanted.emplace(address, &resolver);
    }
  }
  MutexLock lock(mutex_);
  resolved_ = resolved;
  name_trouble_ = trouble;
  std::erase_if(members_, [&](const auto& entry) {
    if (wanted.contains(entry.first)) return false;
    entry.second.link->TakeDown(absl::CancelledError("its name no longer has this address"));
    return true;
  });
  for (const auto& [address, resolver] : wanted) {
    if (members_.contains(address)) continue;
    LinkOptions options = options_;
    std::string& certified_name = options.credentials.tls_server_name;
    if (certified_name.empty()) certified_name = resolver->dns_name();
    members_[address] = {.link = std::make_shared<PeerLink>(calls_, address, std::move(options)),
                         .last_heard = clock_.Now()};
  }
}

bool Roster::IsDue(const Member& member) const {
  if (member.greeting || member.link->resting()) return false;
  if (!member.last_greeted || (member.link->up() && member.told_version < version_)) return true;
  const absl::Time now = clock_.Now();
  const bool eager = !member.link->up() && !member.duplicate && now < member.last_heard + kEagerFor;
  return now >= *member.last_greeted + (eager ? kStepInterval : kGreetingInterval);
}

void Roster::GreetThoseDue() {
  std::vector<std::pair<std::shared_ptr<PeerLink>, bool>> due;
  std::shared_ptr<const SentLedger> purges;
  uint64_t version = 0;
  {
    MutexLock lock(mutex_);
    purges = purges_;
    version = version_;
    for (auto& [address, member] : members_) {
      if (!IsDue(member)) continue;
      member.greeting = true;
      due.emplace_back(member.link, member.purges_digest != purges->digest);
    }
  }
  for (const auto& [link, send_ledger] : due) {
    link->Greet(*purges, send_ledger,
                [this, link = link, version](const absl::StatusOr<Greeting>& greeting) {
                  Greeted(link, version, greeting);
                });
  }
}

void Roster::Greeted(const std::shared_ptr<PeerLink>& link, uint64_t version,
                     const absl::StatusOr<Greeting>& greeting) {
  if (greeting.ok() && greeting->purges != nullptr) AddPurges(*greeting->purges);
  MutexLock lock(mutex_);
  const auto found = members_.find(link->address());
  if (stopping_ || found == members_.end() || found->second.link != link) return;
  Member& member = found->second;
  member = {.link = link, .last_greeted = clock_.Now(), .last_heard = member.last_heard};
  if (!waiters_.empty()) Wake();
  if (!greeting.ok()) return link->TakeDown(greeting.status());

  member.duplicate =
      greeting->daemon == ThisDaemon() || std::ranges::any_of(members_, [&](const auto& other) {
        return other.second.link->up() && other.second.daemon == greeting->daemon;
      });
  member.last_heard = clock_.Now();
  member.daemon = greeting->daemon;
  member.purges_digest = greeting->purges_digest;
  member.told_version = version;
  if (!member.duplicate) return link->BringUp();
  if (link->up()) link->TakeDown(absl::CancelledError("the daemon there is known already"));
}

bool Roster::InStep(uint64_t version) const {
  return resolved_ && std::ranges::all_of(members_, [version](const auto& entry) {
           const Member& member = entry.second;
           return member.last_greeted && (!member.link->up() || member.told_version >= version);
         });
}

void Roster::AnswerWaiters() {
  std::vector<std::pair<absl::AnyInvocable<void(bool)>, bool>> answers;
  {
    MutexLock lock(mutex_);
    for (Waiter& waiter : std::exchange(waiters_, {})) {
      const bool in_step = !stopping_ && InStep(waiter.version);
      if (in_step || stopping_ || clock_.Now() >= waiter.deadline) {
        answers.emplace_back(std::move(waiter.done), in_step);
      } else {
        waiters_.push_back(std::move(waiter));
      }
    }
  }
  for (auto& [done, in_step] : answers) done(in_step);
}

}  // namespace kvloft
