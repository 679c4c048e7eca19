#include "server/cache/retention/retention.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/log.h"
#include "common/status.h"
#include "server/cache/stack/tier_stack.h"

namespace kvloft {
namespace {

// A store that takes longer than this has a client that has stalled.
constexpr absl::Duration kStoreGrace = absl::Seconds(3);

// A tenth of the shortest TTL, from a second to a minute.
absl::Duration SweepInterval(const RetentionConfig& config) {
  absl::Duration ttl = config.ttl;
  for (const TenantRetention& tenant : config.tenants) {
    ttl = std::min(ttl, tenant.ttl.value_or(ttl));
  }
  if (ttl == absl::InfiniteDuration()) return ttl;
  return std::clamp(ttl / 10, absl::Seconds(1), absl::Minutes(1));
}

double QuotaShare(const TenantRetention& tenant, const TierState& tier) {
  auto quota = std::ranges::find(tenant.quotas, tier.name, &Quota::tier);
  if (quota == tenant.quotas.end()) quota = std::ranges::find(tenant.quotas, "", &Quota::tier);
  if (quota == tenant.quotas.end()) return 1;
  if (quota->size_bytes == 0) return quota->percent / 100;
  if (quota->size_bytes >= tier.capacity_bytes) return 1;
  return static_cast<double>(quota->size_bytes) / static_cast<double>(tier.capacity_bytes);
}

RetentionRules RulesFor(const TierState& tier, const RetentionConfig& config,
                        std::shared_ptr<const TtlClock> ttl_clock) {
  RetentionRules rules{.ttl_clock = std::move(ttl_clock), .others = {.ttl = config.ttl}};
  for (const TenantRetention& tenant : config.tenants) {
    rules.tenants[TagOf(tenant.name)] = {tenant.ttl.value_or(config.ttl), QuotaShare(tenant, tier)};
  }
  return rules;
}

bool HasQuotaInBytes(const TenantRetention& tenant) {
  return std::ranges::any_of(tenant.quotas,
                             [](const Quota& quota) { return quota.size_bytes > 0; });
}

bool HasNewPurges(const PlaceList& before, const PlaceList& after) {
  return std::ranges::any_of(after.places(), [&](const Place& place) {
    const Place* const former = before.Find(place.id);
    return place.purges->version() != (former != nullptr ? former->purges->version() : 0);
  });
}

std::string SourceOf(const PlaceReport& report) {
  return absl::StrCat("comes from ", report.kind == PlaceKind::kPeerGroup ? "the peer at " : "",
                      report.location);
}

}  // namespace

Retention::Retention(const TierStack& tiers, const Clock& clock, const RetentionConfig& config,
                     std::shared_ptr<const Clock> wall)
    : tiers_(tiers),
      clock_(clock),
      config_(config),
      ttl_clock_(std::make_shared<TtlClock>(std::move(wall), clock)),
      erase_progress_(std::make_shared<EraseProgress>(tiers.end_level(), SweepInterval(config))),
      places_(ReadReports()),
      published_(std::make_shared<PlaceList>()) {
  MutexLock lock(change_mutex_);
  for (size_t level = 0; level < tiers.end_level(); ++level) {
    const TierState state = tiers_.StateAt(level);
    names_.push_back(state.name);
    rules_.push_back(RulesFor(state, config, ttl_clock_));
  }
  for (const TenantRetention& tenant : config.tenants) log_.RecordName(tenant.name);
  // A folder that has been away learns from the others what it has missed.
  const auto was_used = [](const PlaceReport& report) {
    return report.identified() && report.history != PlaceReport::History::kNone;
  };
  for (const PlaceReport& report : std::views::join(places_.reports())) {
    if (!was_used(report)) continue;
    const std::vector<PurgeRecord> news =
        report.purges->NewPurgesIn(*places_.list().Find(report)->purges);
    if (news.empty()) continue;
    log_.Begin(news, absl::StrCat("has waited for ", report.location), CountPurged());
  }
  logged_change_ = Publish();
  StartErasing();
}

Origin Retention::NewOrigin(NameTag tenant, NameTag name) const {
  MutexLock lock(mutex_);
  return rules_.front().NewOrigin(tenant, name);
}

Liveness Retention::Judge(const Origin& origin) const {
  MutexLock lock(mutex_);
  return rules_.front().Judge(origin);
}

bool Retention::Purged(const Origin& origin) const {
  MutexLock lock(mutex_);
  return rules_.front().purges->Judge(origin) == Liveness::kPurged;
}

absl::Duration Retention::LifeLeft(const Origin& origin) const {
  MutexLock lock(mutex_);
  return rules_.front().LifeLeft(origin);
}

Origin Retention::ForPeers(const Origin& origin) const {
  MutexLock lock(mutex_);
  return peer_rules_.FromPool(origin);
}

bool Retention::Purging() const {
  return std::ranges::any_of(std::views::iota(size_t{0}, names_.size()),
                             [this](size_t level) { return erase_progress_->Purging(level); });
}

bool Retention::HoldsUpPurge(absl::Time began) const {
  return erase_progress_->Purging(0) && clock_.Now() - began > kStoreGrace;
}

double Retention::ShareOf(size_t level, NameTag tenant) const {
  MutexLock lock(mutex_);
  return rules_[level].Of(tenant).share;
}

void Retention::Report(size_t level, TierStats& stats) const {
  const TierState& state = stats.state;
  for (const TenantRetention& tenant : config_.tenants) {
    const NameTag tag = TagOf(tenant.name);
    const auto used = state.used_bytes_by_tenant.find(tag);
    const double quota_bytes = ShareOf(level, tag) * static_cast<double>(state.capacity_bytes);
    stats.tenants.push_back({tenant.name,
                             used != state.used_bytes_by_tenant.end() ? used->second : 0,
                             static_cast<uint64_t>(std::round(quota_bytes))});
  }
  stats.purge_pending = erase_progress_->Pending(level);
}

std::vector<AbsentPlace> Retention::Absent() const {
  MutexLock lock(change_mutex_);
  return places_.Absent();
}

bool Retention::StoringPlaces() const {
  const PlaceTracker::Reports reports = ReadReports();
  return std::ranges::any_of(std::views::join(reports), [](const PlaceReport& report) {
    return report.reachable && report.storing_places;
  });
}

absl::StatusOr<uint64_t> Retention::Purge(PurgeScope scope, absl::string_view caller) {
  MutexLock lock(change_mutex_);
  const bool changed = FollowReports();
  const absl::StatusOr<PurgeRecord> purge = places_.Purge(scope);
  if (!purge.ok()) {
    if (changed) Publish();
    return purge.status();
  }
  log_.Begin({*purge}, absl::StrCat("is made here", caller.empty() ? "" : " by ", caller),
             CountPurged());
  return logged_change_ = Publish();
}

bool Retention::Await(uint64_t purge, absl::Duration timeout) {
  return erase_progress_->Await(purge, timeout);
}

absl::Status Retention::Outcome(uint64_t purge) const {
  std::vector<std::string> faults;
  for (size_t level = 0; level < names_.size(); ++level) {
    const std::optional<absl::Status> outcome = erase_progress_->Outcome(level, purge);
    if (outcome && outcome->ok()) continue;
    faults.push_back(
        absl::StrCat("tier ", names_[level],
                     outcome ? absl::StrCat(": ", outcome->message()) : " has not finished"));
  }
  for (const AbsentPlace& place : Absent()) {
    if (!place.purge_pending) continue;
    faults.push_back(absl::StrCat("the ", place.kind, " that was at ", place.location, " is away"));
  }
  if (faults.empty()) return absl::OkStatus();
  return absl::AbortedError(absl::StrCat(
      "the chunks are no longer served, but not yet erased everywhere (",
      absl::StrJoin(faults, "; "),
      "); the daemon keeps trying, and 'kvloft status' shows when it has succeeded. For storage ",
      "that is gone for good, run 'kvloft retire LOCATION'"));
}

absl::Status Retention::Retire(const std::string& location) {
  MutexLock lock(change_mutex_);
  FollowReports();
  absl::Status status = places_.Retire(location);
  if (status.ok()) LogInfo(location, " is retired, so purges no longer wait for it");
  Publish();
  StartErasing();
  return status;
}

std::shared_ptr<const PlaceList> Retention::MergeFromPeer(const PeerPurges& told,
                                                          absl::string_view peer) {
  MutexLock lock(change_mutex_);
  // Each peer sends a heartbeat every second, and mostly has nothing to tell.
  if (!told.groups && !told.ledger && !told.owed && published_->PeerLedger()) return published_;
  const std::shared_ptr<const PurgeLedger> known = places_.pool().purges;
  places_.MergeFromPeer(told);
  LogNews(*known, absl::StrCat("comes from the peer ", peer));
  if (places_.list() != *published_) Publish();
  return published_;
}

void Retention::Tick() {
  // The arenas must work out anew when their next chunk expires.
  const bool clock_was_set = ttl_clock_->Follow(clock_);
  MutexLock lock(change_mutex_);
  const bool places_changed = FollowReports();
  if (FollowCapacities() || places_changed || clock_was_set) Publish();
  StartErasing();
  if (log_.under_way() && erase_progress_->Await(logged_change_, absl::ZeroDuration())) {
    log_.End(CountPurged());
  }
}

PlaceTracker::Reports Retention::ReadReports() const {
  PlaceTracker::Reports reports = {{tiers_.pool().Place()}};
  for (Level level = 1; level < tiers_.end_level(); ++level) {
    reports.push_back(tiers_.tier(level).Places());
  }
  return reports;
}

PurgeLog::Counts Retention::CountPurged() const {
  PurgeLog::Counts counts;
  for (size_t level = 0; level < names_.size(); ++level) {
    const TierState state = tiers_.StateAt(level);
    if (state.traits.stores_chunks) counts.emplace_back(state.name, state.purged_chunks);
  }
  return counts;
}

bool Retention::FollowReports() {
  PlaceTracker::Reports reports = ReadReports();
  const EraseProgress::Versions erased = erase_progress_->TakeErased();
  if (reports == places_.reports() && erased.empty()) return false;
  // A place goes into service with the first rules after it has been read, even if they are the
  // same.
  bool arrived = false;
  for (const PlaceTracker::News& news : places_.NewsAmong(reports)) {
    const std::shared_ptr<const PurgeLedger> known = places_.pool().purges;
    places_.Take(news);
    LogNews(*known, SourceOf(news.report));
    arrived = arrived || news.arrived;
  }
  places_.Replace(std::move(reports));
  places_.RecordErased(erased);
  return arrived || places_.list() != *published_;
}

// A quota in bytes is a share of a capacity, which changes as storage comes and goes.
bool Retention::FollowCapacities() {
  if (std::ranges::none_of(config_.tenants, HasQuotaInBytes)) return false;
  bool changed = false;
  for (size_t level = 1; level < names_.size(); ++level) {
    RetentionRules rules = RulesFor(tiers_.StateAt(level), config_, ttl_clock_);
    MutexLock lock(mutex_);
    changed = changed || rules.tenants != rules_[level].tenants;
    rules_[level].tenants = std::move(rules.tenants);
  }
  return changed;
}

// Logs the purges that the pool's ledger has gained since it was `known`. Call it before Publish.
void Retention::LogNews(const PurgeLedger& known, absl::string_view source) {
  const std::vector<PurgeRecord> news = known.NewPurgesIn(*places_.pool().purges);
  if (news.empty()) return;
  log_.Begin(news, source, CountPurged());
  logged_change_ = latest_change_ + 1;
}

// Hands the current rules to every level, and returns the change's number. The tiers get them
// before `rules_` changes, so that no tier is given a chunk of a generation that it does not know
// yet.
uint64_t Retention::Publish() {
  const bool purges = HasNewPurges(*published_, places_.list());
  published_ = std::make_shared<const PlaceList>(places_.list());
  std::vector<RetentionRules> next;
  {
    MutexLock lock(mutex_);
    next = rules_;
  }
  for (size_t level = 0; level < next.size(); ++level) {
    next[level].purges = places_.pool().purges;
    next[level].places = published_;
    erase_progress_->SetRetired(level, places_.IsRetired(level));
    if (level == 0) {
      tiers_.pool().arena().SetRules(next[level]);
    } else {
      tiers_.tier(level).SetRules(std::make_shared<RetentionRules>(next[level]));
    }
  }
  const std::shared_ptr<const PurgeLedger> of_peers = published_->PeerLedger();
  RetentionRules peer_rules =
      next.front().For(of_peers ? of_peers : std::make_shared<PurgeLedger>());
  {
    MutexLock lock(mutex_);
    rules_.swap(next);
    std::swap(peer_rules_, peer_rules);
    ++ledger_changes_;
  }
  return latest_change_ = erase_progress_->RecordChange(purges);
}

void Retention::StartErasing() {
  const absl::Time now = clock_.Now();
  for (size_t level = 0; level < names_.size(); ++level) {
    const std::optional<uint64_t> change = erase_progress_->Begin(level, now);
    if (!change) continue;
    auto done = [erase_progress = erase_progress_, name = names_[level], level, change,
                 versions = places_.VersionsAt(level)](const absl::Status& status) {
      if (erase_progress->End(level, *change, status, versions)) {
        LogWarning("tier ", name, " cannot erase purged or expired chunks: ", status.message());
      }
    };
    if (level == 0) {
      tiers_.pool().EraseDead(std::move(done));
    } else {
      tiers_.tier(level).EraseDead(std::move(done));
    }
  }
}

}  // namespace kvloft
