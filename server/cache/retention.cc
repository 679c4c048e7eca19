#include "server/cache/retention.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/log.h"
#include "common/random_bits.h"
#include "server/cache/calendar.h"
#include "server/tiers/pool.h"

namespace kvloft {
namespace {

constexpr absl::Duration kRetryInterval = absl::Seconds(5);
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

double ShareOf(const TenantRetention& tenant, const TierState& tier) {
  auto quota = std::ranges::find(tenant.quotas, tier.name, &Quota::tier);
  if (quota == tenant.quotas.end()) quota = std::ranges::find(tenant.quotas, "", &Quota::tier);
  if (quota == tenant.quotas.end()) return 1;
  if (quota->size_bytes == 0) return quota->percent / 100;
  if (quota->size_bytes >= tier.capacity_bytes) return 1;
  return static_cast<double>(quota->size_bytes) / static_cast<double>(tier.capacity_bytes);
}

Rules RulesFor(const TierState& tier, const RetentionConfig& config,
               std::shared_ptr<const Clock> calendar) {
  Rules rules{.calendar = std::move(calendar), .others = {.ttl = config.ttl}};
  for (const TenantRetention& tenant : config.tenants) {
    rules.tenants[TagOf(tenant.name)] = {tenant.ttl.value_or(config.ttl), ShareOf(tenant, tier)};
  }
  return rules;
}

}  // namespace

Retention::Retention(Pool& pool, const std::vector<Tier*>& tiers, const Clock& clock,
                     const RetentionConfig& config, std::shared_ptr<const Clock> wall)
    : pool_(pool),
      tiers_(tiers),
      clock_(clock),
      run_(RandomBits()),
      calendar_(std::make_shared<Calendar>(std::move(wall))),
      sweep_interval_(SweepInterval(config)),
      found_(tiers.size()) {
  calendar_->Follow(clock_);
  for (const TenantRetention& tenant : config.tenants) tenant_names_.push_back(tenant.name);
  for (size_t level = 0; level <= tiers.size(); ++level) {
    const TierState state = level == 0 ? pool.State() : tiers[level - 1]->State();
    targets_.push_back({state.name, RulesFor(state, config, calendar_)});
  }
  rules_ = targets_.front().rules;
  scrubs_->levels.resize(targets_.size());
  MutexLock lock(change_mutex_);
  PurgeLedger purges = *pool.arena().found_purges();
  for (const Tier* tier : tiers) {
    if (const auto found = tier->Purges()) purges.Merge(*found);
  }
  Apply(std::move(purges));
  StartScrubs();
}

Origin Retention::Stamp(NameTag tenant, NameTag name) const {
  MutexLock lock(mutex_);
  return rules_.Stamp(tenant, name);
}

Verdict Retention::Judge(const Origin& origin) const {
  MutexLock lock(mutex_);
  return rules_.Judge(origin);
}

bool Retention::Purged(const Origin& origin) const {
  MutexLock lock(mutex_);
  return rules_.purges->Judge(origin) == Verdict::kPurged;
}

absl::Duration Retention::LifeLeft(const Origin& origin) const {
  return targets_.front().rules.ExpiryOf(origin) - calendar_->Now();
}

std::shared_ptr<const PurgeLedger> Retention::purges() const {
  MutexLock lock(mutex_);
  return rules_.purges;
}

bool Retention::Purging() const {
  MutexLock lock(scrubs_->mutex);
  return std::ranges::any_of(scrubs_->levels, [latest = scrubs_->latest](const Progress& progress) {
    return progress.running && progress.done < latest;
  });
}

bool Retention::HoldsUpPurge(absl::Time began) const {
  MutexLock lock(scrubs_->mutex);
  const Progress& pool = scrubs_->levels.front();
  return pool.running && pool.done < scrubs_->latest && clock_.Now() - began > kStoreGrace;
}

void Retention::Report(size_t level, TierStats& stats) const {
  const TierState& state = stats.state;
  for (const std::string& name : tenant_names_) {
    const NameTag tag = TagOf(name);
    const auto used = state.used_bytes_by_tenant.find(tag);
    const double share = targets_[level].rules.Of(tag).share;
    stats.tenants.push_back(
        {name, used != state.used_bytes_by_tenant.end() ? used->second : 0,
         static_cast<uint64_t>(std::round(share * static_cast<double>(state.capacity_bytes)))});
  }
  if (purges()->empty()) return;
  MutexLock lock(scrubs_->mutex);
  stats.purge_pending = scrubs_->levels[level].done < scrubs_->latest;
}

uint64_t Retention::Purge(PurgeScope scope) {
  MutexLock lock(change_mutex_);
  PurgeLedger all = *purges();
  all.Add(scope, run_);
  return Apply(std::move(all));
}

void Retention::Learn(const PurgeLedger& purges) {
  MutexLock lock(change_mutex_);
  PurgeLedger all = *this->purges();
  if (all.Merge(purges)) Apply(std::move(all));
}

bool Retention::Await(uint64_t purge, absl::Duration timeout) {
  MutexLock lock(scrubs_->mutex);
  const auto all_tried = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    return std::ranges::all_of(scrubs_->levels,
                               [&](const Progress& progress) { return progress.tried >= purge; });
  };
  if (!all_tried()) scrubs_->ended.WaitFor(scrubs_->mutex, timeout);
  return all_tried();
}

absl::Status Retention::Outcome(uint64_t purge) const {
  std::vector<std::string> faults;
  MutexLock lock(scrubs_->mutex);
  for (size_t level = 0; level < targets_.size(); ++level) {
    const Progress& progress = scrubs_->levels[level];
    if (progress.done >= purge) continue;
    faults.push_back(absl::StrCat("tier ", targets_[level].name,
                                  progress.tried >= purge
                                      ? absl::StrCat(": ", progress.error.message())
                                      : " has not finished"));
  }
  if (faults.empty()) return absl::OkStatus();
  return absl::AbortedError(
      absl::StrCat("the chunks are no longer served, but not yet erased everywhere (",
                   absl::StrJoin(faults, "; "),
                   "); the daemon keeps trying, and 'kvloft status' shows when it has succeeded"));
}

void Retention::Tick() {
  calendar_->Follow(clock_);
  for (size_t i = 0; i < tiers_.size(); ++i) {
    std::shared_ptr<const PurgeLedger> found = tiers_[i]->Purges();
    if (found != nullptr && IsNew(i, found)) Learn(*found);
  }
  StartScrubs();
}

bool Retention::IsNew(size_t tier, const std::shared_ptr<const PurgeLedger>& found) {
  MutexLock lock(change_mutex_);
  return std::exchange(found_[tier], found) != found;
}

// The tiers come first, so that none meets a chunk of a generation that it does not know yet.
uint64_t Retention::Apply(PurgeLedger purges) {
  const auto shared = std::make_shared<const PurgeLedger>(std::move(purges));
  for (size_t level = 0; level < targets_.size(); ++level) {
    auto rules = std::make_shared<Rules>(targets_[level].rules);
    rules->purges = shared;
    if (level == 0) {
      pool_.arena().SetRules(std::move(rules));
    } else {
      tiers_[level - 1]->SetRules(std::move(rules));
    }
  }
  {
    MutexLock lock(mutex_);
    rules_.purges = shared;
    ++ledger_changes_;
  }
  MutexLock lock(scrubs_->mutex);
  return ++scrubs_->latest;
}

void Retention::StartScrubs() {
  const absl::Time now = clock_.Now();
  for (size_t level = 0; level < targets_.size(); ++level) {
    const std::optional<uint64_t> purge = BeginScrub(level, now);
    if (!purge) continue;
    auto done = [scrubs = scrubs_, name = targets_[level].name, level,
                 purge](const absl::Status& status) {
      if (scrubs->End(level, *purge, status)) {
        LogWarning("tier ", name, " cannot erase purged or expired chunks: ", status.message());
      }
    };
    if (level == 0) {
      pool_.Scrub(std::move(done));
    } else {
      tiers_[level - 1]->Scrub(std::move(done));
    }
  }
}

// Nothing unless one is due. Otherwise the number of the last purge that it covers.
std::optional<uint64_t> Retention::BeginScrub(size_t level, absl::Time now) {
  MutexLock lock(scrubs_->mutex);
  Progress& progress = scrubs_->levels[level];
  const absl::Duration interval = progress.error.ok() ? sweep_interval_ : kRetryInterval;
  if (progress.running || (progress.tried == scrubs_->latest && now - progress.began < interval)) {
    return std::nullopt;
  }
  progress.running = true;
  progress.began = now;
  return scrubs_->latest;
}

bool Retention::Scrubs::End(size_t level, uint64_t purge, const absl::Status& status) {
  MutexLock lock(mutex);
  Progress& progress = levels[level];
  progress.running = false;
  progress.tried = purge;
  if (status.ok()) progress.done = purge;
  const bool was_ok = std::exchange(progress.error, status).ok();
  ended.SignalAll();
  return was_ok && !status.ok() && !absl::IsCancelled(status);
}

}  // namespace kvloft
