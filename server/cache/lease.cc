#include "server/cache/lease.h"

#include <algorithm>

namespace kvloft {

void CountLookup(Hierarchy& hierarchy, const Namespace& space, uint64_t chunks) {
  const uint64_t tokens = chunks * space.spec().chunk_tokens;
  hierarchy.tokens.lookup += tokens;
  space.tokens().lookup += tokens;
}

void CountMiss(Hierarchy& hierarchy, const Namespace& space, Miss reason, uint64_t chunks) {
  const uint64_t tokens = chunks * space.spec().chunk_tokens;
  hierarchy.tokens.missed.Add(reason, tokens);
  space.tokens().missed.Add(reason, tokens);
}

namespace {

void CountHit(Hierarchy& hierarchy, const Namespace& space, Level level) {
  const uint64_t tokens = space.spec().chunk_tokens;
  hierarchy.tokens.hit += tokens;
  hierarchy.counters[level].hit_tokens += tokens;
  space.tokens().hit += tokens;
}

}  // namespace

Lease::Lease(Hierarchy& hierarchy, Chain chain, uint32_t start, Hit hit, uint32_t readers,
             std::shared_ptr<ReadAhead> read_ahead)
    : hierarchy_(hierarchy),
      chain_(std::move(chain)),
      start_(start),
      end_(hit.end),
      read_ahead_(std::move(read_ahead)),
      expected_reads_(hierarchy.read_costs.Expect(chain_, hit)),
      chunks_(std::move(hit.chunks)),
      positions_(end_ - start_, {.readers_left = readers}),
      unsettled_(end_ - start_) {
  for (const FoundChunk& found : chunks_) {
    Level& level = positions_[chain_.At(found.index).position - start_].level;
    level = std::max(level, found.level);
  }
}

Lease::~Lease() {
  CancelReadAhead();
  if (superseded_) return;
  const Miss unloaded = unsettled_ > 0 && purged() ? Miss::kPurged : Miss::kNotLoaded;
  for (const Position& position : positions_) {
    if (position.readers_left == 0) continue;
    CountMiss(hierarchy_, chain_.space(), position.failure.value_or(unloaded), 1);
  }
}

bool Lease::Keeps(uint32_t position) {
  MutexLock lock(mutex_);
  return positions_[position - start_].readers_left > 0;
}

void Lease::CancelReadAhead() const {
  if (read_ahead_ != nullptr) read_ahead_->cancelled = true;
}

void Lease::Supersede() {
  MutexLock lock(mutex_);
  superseded_ = true;
}

bool Lease::Settle(uint32_t start, uint32_t arrived_end, uint32_t end, Miss failure) {
  auto found = std::ranges::lower_bound(chunks_, chain_.Index(start, 0), {}, &FoundChunk::index);
  MutexLock lock(mutex_);
  for (uint32_t at = start; at < end; ++at) {
    Position& position = positions_[at - start_];
    if (position.readers_left > 0) {
      if (at >= arrived_end && !position.failure) position.failure = failure;
      if (--position.readers_left == 0) {
        --unsettled_;
        if (position.failure) {
          CountMiss(hierarchy_, chain_.space(), *position.failure, 1);
        } else {
          CountHit(hierarchy_, chain_.space(), position.level);
        }
      }
    }
    for (; found != chunks_.end() && found->index < chain_.Index(at + 1, 0); ++found) {
      if (position.readers_left > 0) continue;
      found->pin = {};
      found->hold = nullptr;
    }
  }
  return unsettled_ == 0;
}

}  // namespace kvloft
