#include "server/policy/reuse_predictor.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>

namespace kvloft {
namespace {

constexpr Tick kTicksPerForecast = 64;
// The history outlasts a tier, or nothing could be learned of what the tier gives up too early.
constexpr uint64_t kHistoryPerChunk = 8;

// The history's value for a key: its wait's number and generation, and its fate.
constexpr int kFateBits = 3;
constexpr int kGenerationBits = 11;
constexpr uint32_t kFateMask = (1 << kFateBits) - 1;
constexpr uint32_t kGenerationMask = (1 << kGenerationBits) - 1;
constexpr uint32_t kMaxWaits = 1 << (32 - kGenerationBits - kFateBits);
// This many waits are not charged, so that a predictor works however little memory is left.
constexpr uint32_t kUnchargedWaits = 1024;

// How many pauses the means remember: of one conversation, and of all.
constexpr uint8_t kPaceTurns = 5;
constexpr uint32_t kMeanPauses = 1024;

constexpr uint8_t kMaxShares = 64;
// The first trait is the number of a conversation's turn, or from here on how shared a prefix is.
constexpr uint8_t kFirstShared = 6;
// Levels of the other traits that no turn has.
constexpr uint8_t kNotATurn = 6;
constexpr uint8_t kAbandoned = 7;

// How far ahead of a walk over a chain its history is fetched.
constexpr size_t kKeysAhead = 16;

template <typename Visit>
void ForEachKey(const GhostTable& history, ReusePredictor::Keys keys, Visit visit) {
  for (size_t i = 0; i < keys.size(); ++i) {
    if (i + kKeysAhead < keys.size()) history.Prefetch(keys[i + kKeysAhead]);
    visit(keys[i]);
  }
}

// How many of the steps the value reaches.
uint8_t Level(uint32_t value, std::initializer_list<uint32_t> steps) {
  return std::ranges::upper_bound(steps, value) - steps.begin();
}

uint8_t LengthLevel(uint32_t chunks) { return Level(chunks, {4, 16, 64}); }

uint32_t RequestAt(Tick time) { return time % (UINT32_MAX - 1) + 1; }

}  // namespace

void ReusePredictor::Cover(uint64_t chunks) { history_.Allow(chunks * kHistoryPerChunk); }

// The next turn often rewrites the end of the last, but gets further than that one did. Chains that
// only share a prefix leave it at the same point each time.
bool ReusePredictor::Match::GoesOn() const {
  return wait->shares == 0 && (end >= wait->end || end > wait->matched_end);
}

Access ReusePredictor::Begin(Keys keys) {
  const Match match = MatchOf(keys);
  // The very same chain at once is the same request: another rank's lookup, or a retry.
  if (match.end == keys.size() &&
      (!match.wait || (match.wait->since == now_ && match.wait->end == match.end))) {
    return UseOf(match);
  }
  Advance();
  NoteReturns(keys);
  const Wait shared = SharedPart(match);
  const Wait own = OwnPart(match, shared.end, keys.size());
  Access use{RequestAt(now_), now_, shared.end, shared.kind, own.kind};
  if (match.wait) Abandon(match, use);
  Open(shared, keys.first(shared.end));
  Open(own, keys.subspan(shared.end));
  if (now_ % kTicksPerForecast == 0) forecast_ = rates_.Predict(now_);
  use.forecast = forecast_;
  return use;
}

Access ReusePredictor::Continue(Keys keys) {
  const Match match = MatchOf(keys);
  if (match.end == keys.size()) return UseOf(match);
  if (!match.wait || match.wait->shares > 0 || match.wait->end != match.end) return Begin(keys);
  Wait& wait = waits_[match.wait->number];
  const double weight = wait.weight();
  rates_.AddWaiting(wait.kind, wait.bin, -weight, now_);
  wait.end = keys.size();
  wait.keys_left += wait.end - match.end;
  wait.key_weight = static_cast<float>(weight / wait.keys_left);
  Enrol(wait, keys.subspan(match.end));
  return UseOf(match);
}

Access ReusePredictor::Recall(Keys keys) const { return UseOf(MatchOf(keys)); }

void ReusePredictor::SetFate(Keys keys, Fate fate) {
  ForEachKey(history_, keys, [&](uint64_t key) {
    const uint32_t value = history_.Get(key);
    const uint32_t wanted = (value & ~kFateMask) | static_cast<uint32_t>(fate);
    if (value != 0 && value != wanted) history_.Set(key, wanted);
  });
}

Fate ReusePredictor::FateOf(uint64_t key) const {
  return static_cast<Fate>(history_.Get(key) & kFateMask);
}

uint32_t ReusePredictor::WaitNumberOf(uint64_t key) const {
  const uint32_t value = history_.Get(key) >> kFateBits;
  const Wait& wait = waits_[value >> kGenerationBits];
  return wait.keys_left > 0 && wait.generation == (value & kGenerationMask) ? wait.number : 0;
}

ReusePredictor::Match ReusePredictor::MatchOf(Keys keys) const {
  Match match;
  for (uint32_t end = keys.size(); end > 0 && !match.before; --end) {
    if (end > kKeysAhead) history_.Prefetch(keys[end - 1 - kKeysAhead]);
    const uint32_t number = WaitNumberOf(keys[end - 1]);
    if (number == 0) continue;
    if (!match.wait) match = {.end = end, .wait = waits_[number]};
    if (number == match.wait->number) {
      match.begin = end - 1;
    } else {
      match.before = waits_[number];
    }
  }
  return match;
}

Access ReusePredictor::UseOf(const Match& match) const {
  Access use{.request = RequestAt(now_), .time = now_, .forecast = forecast_};
  if (!match.wait) return use;
  use.request = match.wait->request;
  if (match.wait->shares > 0) {
    use.shared_end = match.end;
    use.shared_kind = match.wait->kind;
    return use;
  }
  use.own_kind = match.wait->kind;
  if (match.before) {
    use.shared_end = match.begin;
    use.shared_kind = match.before->kind;
  }
  return use;
}

void ReusePredictor::Advance() {
  ++now_;
  for (size_t bin = 0; bin + 1 < kAgeBins; ++bin) {
    while (Wait* wait = by_age_[bin].coldest()) {
      if (now_ - wait->since < FirstAgeOf(bin + 1)) break;
      const double weight = wait->weight();
      rates_.AddWaiting(wait->kind, bin, -weight, now_);
      rates_.AddWaiting(wait->kind, bin + 1, weight, now_);
      by_age_[bin].Remove(*wait);
      by_age_[++wait->bin].MarkUsed(*wait);
    }
  }
}

void ReusePredictor::NoteReturns(Keys keys) {
  ForEachKey(history_, keys, [&](uint64_t key) {
    const uint32_t number = WaitNumberOf(key);
    if (number == 0) return;
    Wait& wait = waits_[number];
    rates_.AddReturn(wait.kind, wait.bin, wait.key_weight, now_);
    if (--wait.keys_left == 0) Close(wait);
  });
}

// A prefix is shared from when a chain branches off it, until one conversation has had it to itself
// for as many turns as others have used it.
ReusePredictor::Wait ReusePredictor::SharedPart(const Match& match) {
  if (!match.wait) return {};
  const bool branches = !match.GoesOn();
  const std::optional<Wait>& last = branches ? match.wait : match.before;
  if (!last) return {};
  const int shares = last->shares + (branches || last->request != match.wait->request ? 1 : -1);
  if (shares <= 0) return {};
  Wait part{.end = branches ? match.end : match.begin,
            .shares = static_cast<uint8_t>(std::min<int>(shares, kMaxShares))};
  part.pace = std::lerp(last->pace, PauseSince(*last), 1.0F / std::min(part.shares, kPaceTurns));
  part.kind = rates_.KindOf({static_cast<uint8_t>(kFirstShared + Level(part.shares, {2, 3, 6, 16})),
                             kNotATurn, PauseLevel(part.pace), LengthLevel(part.end), kNotATurn});
  return part;
}

ReusePredictor::Wait ReusePredictor::OwnPart(const Match& match, uint32_t begin, uint32_t end) {
  Wait part{.end = end, .matched_end = match.end};
  if (begin == end) return part;
  float pause = 0;
  if (begin < match.end) {
    pause = PauseSince(*match.wait);
    part.turn = std::min(match.wait->turn + 1, UINT8_MAX);
    part.pace = std::lerp(match.wait->pace, pause, 1.0F / std::min(part.turn, kPaceTurns));
    pauses_ = std::min(pauses_ + 1, kMeanPauses);
    mean_pause_ = std::lerp(mean_pause_, pause, 1.0F / static_cast<float>(pauses_));
  }
  part.kind = rates_.KindOf({
      Level(part.turn, {1, 2, 3, 5, 12}),
      Level(end - match.end, {1, 2, 4, 12, 40}),
      part.turn > 0 ? PauseLevel(part.pace) : uint8_t{0},
      LengthLevel(end - begin),
      part.turn > 1 ? PauseLevel(pause) : uint8_t{0},
  });
  return part;
}

// Gives what a chain leaves behind of the one before it a kind of its own.
void ReusePredictor::Abandon(const Match& match, Access& use) {
  Wait& wait = waits_[match.wait->number];
  if (wait.shares > 0 || wait.keys_left == 0) return;
  use.abandoned_request = wait.request;
  use.abandoned_kind = rates_.KindOf({0, kAbandoned, kAbandoned, kAbandoned, kAbandoned});
  rates_.AddWaiting(wait.kind, wait.bin, -wait.weight(), now_);
  wait.kind = use.abandoned_kind;
  wait.key_weight = 1.0F / static_cast<float>(wait.keys_left);
  rates_.AddWaiting(wait.kind, wait.bin, wait.weight(), now_);
}

float ReusePredictor::PauseSince(const Wait& wait) const {
  return std::log2(static_cast<float>(now_ - wait.since + 1));
}

// From 1 to 5, in doublings around the mean, so that it means the same under any load.
uint8_t ReusePredictor::PauseLevel(float pause) const {
  return static_cast<uint8_t>(std::clamp(3.5F + pause - mean_pause_, 1.0F, 5.0F));
}

bool ReusePredictor::TryGrowWaits() {
  if (waits_.size() == kMaxWaits) return false;
  if (waits_.size() >= kUnchargedWaits &&
      !MemoryBudget::OfProcess().TryGrowHistory(waits_memory_, sizeof(Wait) + sizeof(uint32_t))) {
    return false;
  }
  closed_.push_back(waits_.size());
  waits_.emplace_back();
  return true;
}

void ReusePredictor::Open(Wait wait, Keys keys) {
  if (keys.empty()) return;
  if (closed_.empty() && !TryGrowWaits()) DropOldest();
  wait.number = closed_.back();
  closed_.pop_back();
  wait.generation = waits_[wait.number].generation;
  wait.since = now_;
  wait.request = RequestAt(now_);
  wait.keys_left = keys.size();
  wait.key_weight = 1.0F / static_cast<float>(keys.size());
  by_age_[0].MarkUsed(waits_[wait.number] = wait);
  Enrol(wait, keys);
}

// Puts the wait's whole weight on the books, and makes these keys name it.
void ReusePredictor::Enrol(const Wait& wait, Keys keys) {
  rates_.AddWaiting(wait.kind, wait.bin, wait.weight(), now_);
  const uint32_t name = (wait.number << kGenerationBits | wait.generation) << kFateBits;
  ForEachKey(history_, keys,
             [&](uint64_t key) { history_.Set(key, name | (history_.Get(key) & kFateMask)); });
}

void ReusePredictor::Close(Wait& wait) {
  by_age_[wait.bin].Remove(wait);
  closed_.push_back(wait.number);
}

void ReusePredictor::DropOldest() {
  size_t bin = kAgeBins - 1;
  while (by_age_[bin].size() == 0) --bin;
  Wait& wait = *by_age_[bin].coldest();
  rates_.AddWaiting(wait.kind, bin, -wait.weight(), now_);
  wait.keys_left = 0;
  wait.generation = (wait.generation + 1) & kGenerationMask;
  Close(wait);
}

}  // namespace kvloft
