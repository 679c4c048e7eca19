#include "server/policy/adaptive_order.h"

#include <algorithm>
#include <deque>
#include <limits>
#include <utility>
#include <vector>

namespace kvloft {
namespace {

// A victim is the worst of so many cohorts, which makes its cost constant.
constexpr size_t kCandidates = 128;
constexpr size_t kNewestCandidates = 8;
constexpr int kMaxBranchDepth = 16;
// For every so many cohorts, one more chunk is the least that closes a cohort. That bounds their
// memory when requests are tiny.
constexpr size_t kCohortsPerLeastChunk = 4096;

struct Cohort;

// A member of a ring, or the anchor by which a cohort holds one.
struct RingLink {
  bool alone() const { return next == this; }

  void Leave() {
    previous->next = next;
    next->previous = previous;
    next = previous = this;
  }

  // Makes one ring of this link's and the other's.
  void Join(RingLink& other) {
    std::swap(previous->next, other.previous->next);
    std::swap(previous, other.previous);
  }

  RingLink* previous = this;
  RingLink* next = this;
};

// The chunks that one request was the last to use, tail first: either those that it shares with
// other conversations or its own. It is a member of the `branches` of the cohort that has its head.
struct Cohort : RingLink {
  EvictionList chunks;
  RingLink branches;
  LruLink<Cohort> link;
  Tick time = 0;
  uint32_t request = 0;
  uint32_t number = 0;      // In `cohorts_`.
  uint32_t live_index = 0;  // In `live_`.
  Kind kind = kUnknownKind;
  bool shared = false;
};

class AdaptiveOrder final : public EvictionOrder {
 public:
  void Add(EvictionNode& chunk, uint64_t /*hash*/) override {
    Put(chunk, CohortFor(untouched_, 0, kUnknownKind));
  }

  void Advance(const Access& use) override {
    victim_ = nullptr;
    if (use.time < now_) return;
    now_ = use.time;
    forecast_ = use.forecast;
  }

  void Touch(EvictionNode& chunk, const Access& use, uint32_t position) override {
    const bool shared = position < use.shared_end;
    Cohort& from = cohorts_[chunk.place];
    Cohort& to = shared ? CohortFor(shared_, use.request, use.shared_kind)
                        : CohortFor(own_, use.request, use.own_kind);
    to.shared = shared;
    if (&from == &to) return to.chunks.MarkUsed(chunk);
    if (shared && own_ != nullptr && own_->request == use.request) MakeBranch(*own_, to);
    if (from.request != 0 && (shared || !from.shared)) {
      // What stays behind is a branch off this chain.
      MakeBranch(from, to);
      if (from.request == use.abandoned_request && !from.shared) from.kind = use.abandoned_kind;
      if (from.chunks.size() == 1) to.branches.Join(from.branches);
    }
    Remove(chunk);
    Put(chunk, to);
  }

  EvictionNode* Victim(InUse in_use) override {
    if (victim_ == nullptr || in_use(*victim_->chunks.coldest())) victim_ = Worst(in_use);
    if (victim_ != nullptr) return victim_->chunks.coldest();
    EvictionNode* victim = nullptr;
    by_age_.Victim([&](Cohort& cohort) {
      victim = cohort.chunks.Victim(in_use);
      return victim == nullptr;
    });
    return victim;
  }

  void Remove(EvictionNode& chunk) override {
    Cohort& cohort = cohorts_[chunk.place];
    cohort.chunks.Remove(chunk);
    if (cohort.chunks.size() == 0) Close(cohort);
  }

 private:
  static void Put(EvictionNode& chunk, Cohort& cohort) {
    chunk.place = cohort.number;
    cohort.chunks.MarkUsed(chunk);
  }

  static void MakeBranch(Cohort& branch, Cohort& trunk) {
    branch.Leave();
    trunk.branches.Join(branch);
  }

  Cohort& CohortFor(Cohort*& latest, uint32_t request, Kind kind) {
    const bool goes_on =
        latest != nullptr &&
        ((latest->request == request && latest->time == now_ && latest == by_age_.warmest()) ||
         latest->chunks.size() < live_.size() / kCohortsPerLeastChunk);
    if (!goes_on) latest = &Open();
    latest->request = request;
    latest->time = now_;
    latest->kind = kind;
    if (latest != by_age_.warmest()) by_age_.MarkUsed(*latest);
    return *latest;
  }

  Cohort& Open() {
    if (closed_.empty()) {
      closed_.push_back(&cohorts_.emplace_back());
      closed_.back()->number = cohorts_.size() - 1;
    }
    Cohort& cohort = *closed_.back();
    closed_.pop_back();
    cohort.shared = false;
    cohort.live_index = live_.size();
    live_.push_back(&cohort);
    return cohort;
  }

  void Close(Cohort& cohort) {
    for (Cohort** pointer : {&own_, &shared_, &untouched_, &victim_}) {
      if (*pointer == &cohort) *pointer = nullptr;
    }
    cohort.Leave();
    cohort.branches.Leave();
    by_age_.Remove(cohort);
    live_[cohort.live_index] = live_.back();
    live_.back()->live_index = cohort.live_index;
    live_.pop_back();
    closed_.push_back(&cohort);
  }

  // Null if the candidates' tails are all in use.
  Cohort* Worst(InUse in_use) {
    Cohort* worst =
        by_age_.Victim([&](const Cohort& cohort) { return in_use(*cohort.chunks.coldest()); });
    if (worst == nullptr || forecast_ == nullptr) return worst;
    float least = WorthOf(*worst);
    const auto consider = [&](Cohort* cohort) {
      const float worth = WorthOf(*cohort);
      if (worth > least || (worth == least && cohort->time >= worst->time)) return;
      if (in_use(*cohort->chunks.coldest())) return;
      least = worth;
      worst = cohort;
    };
    Cohort* newest = by_age_.warmest();
    for (size_t i = 0; i < kNewestCandidates && newest != nullptr; ++i) {
      consider(std::exchange(newest, newest->link.colder));
    }
    for (size_t i = std::min(kCandidates, live_.size()); i > 0; --i) {
      if (++hand_ >= live_.size()) hand_ = 0;
      consider(live_[hand_]);
    }
    for (int depth = 0; depth < kMaxBranchDepth && !worst->branches.alone(); ++depth) {
      auto* branch = static_cast<Cohort*>(worst->branches.next);
      if (in_use(*branch->chunks.coldest())) break;
      worst = branch;
    }
    return worst;
  }

  float WorthOf(const Cohort& cohort) const {
    // What is being stored goes last, and so does a prefix that others hang on.
    if (cohort.time == now_ || (cohort.shared && !cohort.branches.alone())) {
      return std::numeric_limits<float>::infinity();
    }
    return forecast_->Worth(cohort.kind, now_ - cohort.time);
  }

  std::deque<Cohort> cohorts_;
  std::vector<Cohort*> live_;
  std::vector<Cohort*> closed_;
  Lru<Cohort, &Cohort::link> by_age_;
  // The latest cohort of each sort, and the one that is being evicted.
  Cohort* own_ = nullptr;
  Cohort* shared_ = nullptr;
  Cohort* untouched_ = nullptr;
  Cohort* victim_ = nullptr;
  size_t hand_ = 0;
  Tick now_ = 0;
  std::shared_ptr<const Forecast> forecast_;
};

}  // namespace

std::unique_ptr<EvictionOrder> NewAdaptiveOrder() { return std::make_unique<AdaptiveOrder>(); }

}  // namespace kvloft
