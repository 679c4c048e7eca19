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
  const absl::Duration by_clock = Observe() - stored_at;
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
  if (stamped_under == nullptr) {
    stamped_under = stored_at < settings_.front().first ? &settings_.front() : &present;
  }
  return {by_clock, by_clock + std::max(stamped_under->lead - present.lead, absl::ZeroDuration())};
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
