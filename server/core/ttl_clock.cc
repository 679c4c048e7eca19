#include "server/core/ttl_clock.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "absl/time/clock.h"

namespace kvloft {
namespace {

// Stamps are in whole seconds, so a smaller step changes nothing that they can show.
constexpr absl::Duration kSmallestStep = absl::Milliseconds(500);
constexpr size_t kMaxSettings = 32;

absl::Duration GracePeriod(absl::Duration ttl) { return std::min(ttl / 10, absl::Minutes(10)); }

absl::Time WholeSeconds(absl::Time time) {
  return absl::FromUnixSeconds(absl::ToUnixSeconds(time));
}

}  // namespace

TtlClock::TtlClock(std::shared_ptr<const Clock> wall, const Clock& steady)
    : wall_(std::move(wall)), followed_at_(steady.Now()) {
  const absl::Time now = ReadWall();
  settings_.push_back({now, now, now - followed_at_});
}

absl::Time TtlClock::Now() const {
  MutexLock lock(mutex_);
  return Observe();
}

TtlClock::Age TtlClock::AgeOf(absl::Time stored_at, absl::Duration ttl) const {
  MutexLock lock(mutex_);
  const absl::Time now = Observe();
  const Setting& present = settings_.back();
  const absl::Duration set_back_by = SettingOf(stored_at, ttl).lead - present.lead;
  // A leap since the last comparison is a step that Follow has yet to confirm.
  const bool has_leapt = now - (followed_at_ + present.lead) > kMaxSkew;
  const absl::Duration lasted = has_leapt ? absl::ZeroDuration() : now - present.first;
  return {.by_clock = now - stored_at,
          .at_most = now - stored_at + std::max(set_back_by, absl::ZeroDuration()),
          .trusted = lasted >= GracePeriod(ttl),
          .setting_lasted = lasted};
}

// The setting under which a chunk is taken to have been stamped.
const TtlClock::Setting& TtlClock::SettingOf(absl::Time stored_at, absl::Duration ttl) const {
  const Setting& present = settings_.back();
  const Setting* stamped_under = nullptr;
  for (const Setting& setting : std::views::reverse(settings_)) {
    // Other daemons stamp by the present time too, give or take their skew.
    const absl::Duration margin =
        &setting == &present ? std::min(kMaxSkew, ttl / 10) : absl::ZeroDuration();
    if (stored_at < WholeSeconds(setting.first - margin) || stored_at > setting.last + margin) {
      continue;
    }
    // A time that the clock has shown twice counts as the earlier moment, unless that would take
    // more than half of its life from a chunk that was stamped at the later one.
    if (stamped_under == nullptr ||
        (setting.lead > stamped_under->lead && setting.lead - stamped_under->lead <= ttl / 2)) {
      stamped_under = &setting;
    }
  }
  if (stamped_under != nullptr) return *stamped_under;
  // The chunk is from before this run, or from another daemon. It goes by the first trusted setting
  // that found it alive. One that called it expired from the outset may well have been ahead.
  const auto found_it_alive = [&](const Setting& setting) {
    return setting.last - setting.first >= GracePeriod(ttl) && stored_at < setting.first &&
           setting.first - stored_at < ttl;
  };
  const auto first = std::ranges::find_if(settings_, found_it_alive);
  return first != settings_.end() ? *first : present;
}

bool TtlClock::Follow(const Clock& steady) {
  MutexLock lock(mutex_);
  const absl::Time before = steady.Now();
  const absl::Time day = Observe();
  const absl::Time now = steady.Now();
  // A pause between the readings would pass for a step.
  if (now - before > kSmallestStep / 2) return false;
  const absl::Time since = std::exchange(followed_at_, now);
  Setting& present = settings_.back();
  if (const absl::Duration lead = day - now;
      absl::AbsDuration(lead - present.lead) > kSmallestStep) {
    // The step came at some moment since the last comparison.
    present.last = now + present.lead;
    Begin({since + lead, day, lead});
  }
  return std::exchange(was_set_, false);
}

absl::Time TtlClock::ReadWall() const { return wall_ != nullptr ? wall_->Now() : absl::Now(); }

// A step back is noticed at once, or every chunk would seem to come from the future until the next
// comparison.
absl::Time TtlClock::Observe() const {
  const absl::Time now = ReadWall();
  Setting& present = settings_.back();
  if (now < present.last - kSmallestStep) {
    Begin({now, now, present.lead - (present.last - now)});
    return now;
  }
  return present.last = std::max(present.last, now);
}

void TtlClock::Begin(const Setting& setting) const {
  // The first stays, since all that was stored before this run goes by it.
  if (settings_.size() == kMaxSettings) settings_.erase(settings_.begin() + 1);
  settings_.push_back(setting);
  was_set_ = true;
}

}  // namespace kvloft
