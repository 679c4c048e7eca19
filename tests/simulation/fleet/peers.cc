#include "tests/simulation/fleet/peers.h"

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "server/tiers/peer/heartbeat.h"
#include "tests/simulation/machine/dice.h"
#include "tests/simulation/machine/report.h"

namespace kvloft::simulation {
namespace {

constexpr absl::Duration kGreetingInterval = absl::Milliseconds(80);

using FindResult = std::vector<std::optional<Origin>>;

struct PeerRead {
  std::array<std::byte, Prompt::kChunkBytes> page;
  std::optional<absl::StatusOr<ReadResult>> label;
};

// The caller waits for the answer, as a thread of PeerService does.
std::shared_ptr<PeerRead> Borrow(Cache& cache, const ChunkId& id) {
  const auto loan = std::make_shared<PeerRead>();
  cache.ServePeerRead({id, Prompt::kChunkBytes}, absl::MakeSpan(loan->page), PagesOwner(loan),
                      [loan](absl::StatusOr<ReadResult> label) {
                        loan->label = std::move(label);
                        WakeAll(loan.get());
                      });
  while (!loan->label) Wait(loan.get());
  return loan;
}

v1::GreetResponse AnswerGreeting(Cache& cache, const v1::GreetRequest& request,
                                 const std::string& caller) {
  static auto& answers = *new std::map<std::shared_ptr<const PlaceList>, SentGroups>;
  const auto places = cache.MergePeerPurges(Must(ParseHeartbeat(request)), caller);
  return WriteAnswer(answers.try_emplace(places, *places).first->second, request);
}

// It needs no lock, since a fiber gives up the processor only in a call that may wait.
class Peers final : public Tier {
 public:
  Peers(Fleet& fleet, const Node& node) : fleet_(fleet), node_(node) {}

  ~Peers() override {
    stopping_ = true;
    WakeAll(this);
    for (const ThreadId thread : threads_) JoinThread(thread);
  }

  void Ask(const std::vector<ChunkInfo>& chunks, absl::AnyInvocable<void()> done) override {
    Spawn([this, chunks, done = std::move(done)]() mutable {
      for (Node& peer : fleet_.nodes) {
        if (up_[peer.index]) Find(peer, chunks);
      }
      done();
    });
  }

  bool Contains(const ChunkId& id) const override {
    return std::ranges::any_of(fleet_.nodes, [&](const Node& peer) { return Holds(peer, id); });
  }

  std::unique_ptr<TierPin> TryPin(const ChunkId& id) override {
    return Contains(id) ? std::make_unique<TierPin>() : nullptr;
  }

  void Read(const ChunkId& id, absl::Span<const Bytes> pages, ReadDone done) override {
    Spawn([this, id, page = pages.front(), done = std::move(done)]() mutable {
      for (Node& peer : fleet_.nodes) {
        if (!Holds(peer, id)) continue;
        const auto loan = Call(peer, [id](Cache& cache) { return Borrow(cache, id); });
        if (!loan || !(*loan)->label->ok()) continue;
        std::ranges::copy((*loan)->page, page.begin());
        const ReadResult& label = **(*loan)->label;
        return done(ReadResult{label.checksum, rules_->ToPool(label.origin)});
      }
      done(absl::NotFoundError("no peer has it"));
    });
  }

  void Write(const ChunkInfo& /*chunk*/, std::shared_ptr<WriteSource> /*source*/,
             WriteDone /*done*/) override {
    Violation("a chunk was written to the peers");
  }

  void Discard(const ChunkId& id) override {
    for (auto& sightings : sightings_) sightings.erase(id);
  }

  void Touch(absl::Span<const ChunkId> /*chain*/, const Access& /*use*/) override {}
  void Observe(const Observer& /*observer*/) override {}
  ListCursor List(uint64_t /*cursor*/, std::vector<ChunkId>& /*ids*/) const override {
    return std::nullopt;
  }

  void SetRules(std::shared_ptr<const RetentionRules> rules) override {
    if (const auto ledger = rules->places->PeerLedger()) {
      rules_ = std::make_shared<RetentionRules>(rules->For(ledger));
    }
    MergeFromPeer({.groups = rules->places});
    if (std::exchange(places_, rules->places) == nullptr) Spawn([this] { KeepGreeting(); });
  }

  void EraseDead(EraseDone done) override {
    AfterGreetings([this, done = std::move(done)]() mutable {
      std::string untold;
      for (const Node& peer : fleet_.nodes) {
        if (!node_.peers[peer.index] || up_[peer.index] || OwedTo(peer) == nullptr) continue;
        absl::StrAppend(&untold, " ", peer.address());
      }
      done(untold.empty() ? absl::OkStatus() : absl::UnavailableError("not told:" + untold));
    });
  }

  std::vector<PlaceReport> Places() const override {
    std::vector<PlaceReport> reports = {
        {.kind = PlaceKind::kPeerGroup, .reachable = true, .places = groups_->groups}};
    for (const Node& peer : fleet_.nodes) {
      if (!node_.peers[peer.index]) continue;
      reports.push_back({.kind = PlaceKind::kPeer,
                         .location = peer.address(),
                         .reachable = up_[peer.index],
                         .purges = received_[peer.index]});
    }
    return reports;
  }

  void Probe(ProbeDone done) override {
    AfterGreetings([done = std::move(done)]() mutable { done(absl::OkStatus()); });
  }

  TierState State() const override {
    return {.name = kPeersName, .type = "peer", .traits = kPeerTierTraits};
  }

 private:
  void Spawn(absl::AnyInvocable<void()> task) {
    const auto shared = std::make_shared<absl::AnyInvocable<void()>>(std::move(task));
    threads_.push_back(StartThread([shared] { (*shared)(); }));
  }

  // Nothing if the question or the answer is lost. `serve` may outlive the caller's process.
  template <typename Serve>
  std::optional<std::invoke_result_t<Serve, Cache&>> Call(Node& peer, const Serve& serve) {
    const auto answer = std::make_shared<std::optional<std::invoke_result_t<Serve, Cache&>>>();
    const auto travel = [&] {
      Sleep(absl::Microseconds(dice.Below(dice.Pick({50, 500}))));
      return fleet_.Reaches(node_, peer);
    };
    if (travel()) {
      peer.calls.push_back(
          StartThread([answer, serve, &cache = peer.daemon->cache()] { *answer = serve(cache); },
                      peer.process));
      if (JoinThread(peer.calls.back()) && travel()) return *answer;
    }
    up_[peer.index] = false;
    return std::nullopt;
  }

  void Find(Node& peer, const std::vector<ChunkInfo>& chunks) {
    const std::optional<FindResult> findings = Call(peer, [chunks](Cache& cache) {
      FindResult found;
      for (const ChunkInfo& chunk : chunks) found.push_back(cache.FindForPeer(chunk.id));
      return found;
    });
    for (size_t i = 0; i < chunks.size(); ++i) {
      sightings_[peer.index][chunks[i].id] = findings ? (*findings)[i] : std::nullopt;
    }
  }

  bool Holds(const Node& peer, const ChunkId& id) const {
    const auto found = sightings_[peer.index].find(id);
    if (!up_[peer.index] || found == sightings_[peer.index].end() || !found->second) return false;
    const Origin origin = *found->second;
    return rules_ != nullptr && std::shared_ptr(rules_)->Live(origin);
  }

  void AfterGreetings(absl::AnyInvocable<void()> done) {
    waiters_.push_back(std::move(done));
    WakeAll(this);
  }

  void KeepGreeting() {
    while (!stopping_ || !waiters_.empty()) {
      auto waiters = std::exchange(waiters_, {});
      const std::shared_ptr<const SentGroups> told = groups_;
      for (Node& peer : fleet_.nodes) {
        if (node_.peers[peer.index]) Greet(peer);
      }
      for (auto& done : waiters) done();
      if (!stopping_ && waiters_.empty() && told == groups_) {
        Wait(this, Uptime() + kGreetingInterval);
      }
    }
  }

  std::shared_ptr<const PurgeLedger> OwedTo(const Node& peer) const {
    std::shared_ptr<const PurgeLedger> owed = places_->OwedTo(peer.address());
    const std::shared_ptr<const PurgeLedger>& received = received_[peer.index];
    return owed != nullptr && received != nullptr && *received == *owed ? nullptr : owed;
  }

  void Greet(Node& peer) {
    const std::shared_ptr<const SentGroups> ours = groups_;
    const std::shared_ptr<const PurgeLedger> owed = OwedTo(peer);
    const std::optional<HeartbeatReply> last = std::exchange(answers_[peer.index], std::nullopt);
    const v1::GreetRequest request =
        MakeHeartbeatRequest(*ours, last ? &*last : nullptr, owed.get());
    const auto response = Call(peer, [request, caller = node_.address()](Cache& cache) {
      return AnswerGreeting(cache, request, caller);
    });
    if (!response) return;
    MergeFromPeer(
        answers_[peer.index].emplace(Must(ParseHeartbeatResponse(*response, *ours))).told);
    if (owed != nullptr) received_[peer.index] = owed;
    up_[peer.index] = true;
  }

  void MergeFromPeer(const PeerPurges& told) {
    if (told.groups == nullptr && told.ledger == nullptr) return;
    PlaceList merged = *groups_->groups;
    merged.MergeFromPeer(told);
    if (merged.PeerGroups() == *groups_->groups) return;
    groups_ = std::make_shared<SentGroups>(merged);
    WakeAll(this);
  }

  Fleet& fleet_;
  const Node& node_;
  std::shared_ptr<const RetentionRules> rules_;  // Null until the daemon has met a peer.
  std::shared_ptr<const PlaceList> places_;
  std::shared_ptr<const SentGroups> groups_ = std::make_shared<SentGroups>(PlaceList());
  std::array<std::optional<HeartbeatReply>, kNodes> answers_;
  std::array<std::shared_ptr<const PurgeLedger>, kNodes> received_;
  Nodes up_;  // Those that have answered a heartbeat, and every call since.
  std::array<absl::flat_hash_map<ChunkId, std::optional<Origin>>, kNodes> sightings_;
  std::vector<absl::AnyInvocable<void()>> waiters_;
  std::vector<ThreadId> threads_;
  bool stopping_ = false;
};

}  // namespace

std::unique_ptr<Tier> OpenPeers(Fleet& fleet, const Node& node) {
  return std::make_unique<Peers>(fleet, node);
}

}  // namespace kvloft::simulation
