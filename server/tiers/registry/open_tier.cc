#include "server/tiers/registry/open_tier.h"

#include <atomic>
#include <utility>

#include "common/hang_watch.h"
#include "common/mutex.h"
#include "common/thread_pool.h"
#include "common/threads.h"
#include "server/tiers/shared/shared_tier.h"
#include "server/tiers/tier_type.h"

namespace kvloft {
namespace {

constexpr absl::Duration kHangTimeout = absl::Seconds(3);

// The state that a LateTier shares with the thread that opens the real tier.
struct Opening {
  void End(absl::StatusOr<std::unique_ptr<Tier>> opened) {
    MutexLock lock(mutex);
    result = std::move(opened);
    under_way = false;
    if (!result.ok()) return;
    if (rules != nullptr) (*result)->SetRules(rules);
    if (observer) ReplayToObserver(**result);
    tier = result->get();
  }

  // Event subscribers listed the tier while it seemed empty, so they are now told of each chunk.
  void ReplayToObserver(Tier& opened) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    opened.Observe(observer);
    for (ListCursor cursor = 0; cursor;) {
      std::vector<ChunkId> ids;
      cursor = opened.List(*cursor, ids);
      for (const ChunkId& id : ids) observer(id, Change::kStored);
    }
  }

  absl::Status status() {
    MutexLock lock(mutex);
    return result.ok() ? absl::OkStatus() : absl::UnavailableError(result.status().message());
  }

  // Returns true if the last attempt has failed, in which case the caller must make the next.
  bool TryBeginRetry() {
    MutexLock lock(mutex);
    return !result.ok() && !std::exchange(under_way, true);
  }

  std::atomic<Tier*> tier = nullptr;
  Mutex mutex{LockRank::kLateTier};
  bool under_way ABSL_GUARDED_BY(mutex) = true;
  absl::StatusOr<std::unique_ptr<Tier>> result ABSL_GUARDED_BY(mutex) =
      absl::UnavailableError("its storage has hung since start-up");
  // These are passed to the real tier once it is open.
  std::shared_ptr<const RetentionRules> rules ABSL_GUARDED_BY(mutex);
  Observer observer ABSL_GUARDED_BY(mutex);
};

// The cache reads the traits only once, so they are those of the tier that is yet to open.
TierState UnopenedState(const TierConfig& config) {
  TierState state{.name = config.name,
                  .type = config.type->name,
                  .detail = "storage that does not answer",
                  .traits = config.type->traits,
                  .healthy = false,
                  .capacity_bytes = config.size_bytes.value_or(0)};
  if (config.type->traits.shared) {
    state.window_bytes = kSharedWindowBytes;
    state.window_chunks = kSharedWindowChunks;
  }
  return state;
}

// The proxy that OpenTier returns for a tier that is not open yet.
class LateTier final : public Tier {
 public:
  LateTier(const TierConfig& config, std::shared_ptr<Opening> opening)
      : config_(config), unopened_(UnopenedState(config)), opening_(std::move(opening)) {}

  void Ask(const std::vector<ChunkInfo>& chunks, absl::AnyInvocable<void()> done) override {
    tier() != nullptr ? tier()->Ask(chunks, std::move(done)) : done();
  }

  bool Contains(const ChunkId& id) const override {
    return tier() != nullptr && tier()->Contains(id);
  }

  std::unique_ptr<TierPin> TryPin(const ChunkId& id) override {
    return tier() != nullptr ? tier()->TryPin(id) : nullptr;
  }

  std::vector<std::unique_ptr<TierPin>> TryPinAll(absl::Span<const ChunkId> ids) override {
    return tier() != nullptr ? tier()->TryPinAll(ids) : Tier::TryPinAll(ids);
  }

  void Touch(absl::Span<const ChunkId> chain, const Access& use) override {
    if (tier() != nullptr) tier()->Touch(chain, use);
  }

  void Read(const ChunkId& id, absl::Span<const Bytes> pages, ReadDone done) override {
    tier() != nullptr ? tier()->Read(id, pages, std::move(done)) : FailUnopened(std::move(done));
  }

  void Write(const ChunkInfo& chunk, std::shared_ptr<WriteSource> source, WriteDone done) override {
    if (tier() == nullptr) return FailUnopened(std::move(done));
    tier()->Write(chunk, std::move(source), std::move(done));
  }

  bool Isolate(const ChunkId& overdue) override {
    return tier() != nullptr && tier()->Isolate(overdue);
  }

  uint64_t RoomBytes(NameTag tenant) const override {
    return tier() != nullptr ? tier()->RoomBytes(tenant) : 0;
  }
  void Discard(const ChunkId& id) override {
    if (tier() != nullptr) tier()->Discard(id);
  }

  void Observe(const Observer& observer) override {
    MutexLock lock(opening_->mutex);
    opening_->observer = observer;
    if (tier() != nullptr) tier()->Observe(observer);
  }

  ListCursor List(uint64_t cursor, std::vector<ChunkId>& ids) const override {
    return tier() != nullptr ? tier()->List(cursor, ids) : std::nullopt;
  }

  void SetRules(std::shared_ptr<const RetentionRules> rules) override {
    MutexLock lock(opening_->mutex);
    opening_->rules = rules;
    if (tier() != nullptr) tier()->SetRules(std::move(rules));
  }

  void EraseDead(EraseDone done) override {
    tier() != nullptr ? tier()->EraseDead(std::move(done)) : FailUnopened(std::move(done));
  }

  std::vector<PlaceReport> Places() const override {
    if (tier() != nullptr) return tier()->Places();
    if (config_.type->traits.shared) return {UnreadSharedPlace(config_)};
    std::vector<PlaceReport> reports;
    for (const std::string& folder : config_.Texts("path")) reports.push_back({.location = folder});
    return reports;
  }

  void Probe(ProbeDone done) override {
    const absl::Status status = opening_->status();
    if (status.ok()) return tier()->Probe(std::move(done));
    if (opening_->TryBeginRetry()) {
      // The thread is detached because it may hang. A later probe finds the outcome.
      const absl::Status started = StartDetached([opening = opening_, config = config_] {
        opening->End(UnlessOutOfThreads([&] { return config.type->open(config); }));
      });
      if (!started.ok()) opening_->End(started);
    }
    done(status);
  }

  TierState State() const override {
    if (tier() != nullptr) return tier()->State();
    TierState state = unopened_;
    state.last_error = std::string(opening_->status().message());
    return state;
  }

 private:
  Tier* tier() const { return opening_->tier; }

  template <typename Done>
  void FailUnopened(Done done) {
    failure_thread_.Post([done = std::move(done)]() mutable {
      done(absl::UnavailableError("it could not be opened at start-up"));
    });
  }

  const TierConfig config_;
  const TierState unopened_;
  const std::shared_ptr<Opening> opening_;
  ThreadPool failure_thread_{"kvloft-late", 1};
};

}  // namespace

absl::StatusOr<std::unique_ptr<Tier>> OpenTier(const TierConfig& config) {
  auto opening = std::make_shared<Opening>();
  const auto open = [opening, config] {
    opening->End(UnlessOutOfThreads([&] { return config.type->open(config); }));
  };
  if (RunUnlessItHangs(open, kHangTimeout)) {
    MutexLock lock(opening->mutex);
    const bool may_return =
        config.type->traits.shared && absl::IsUnavailable(opening->result.status());
    if (!may_return) return std::move(opening->result);
  }
  return std::make_unique<LateTier>(config, std::move(opening));
}

}  // namespace kvloft
