#include "server/cache/read/lease.h"

#include <algorithm>
#include <utility>

namespace kvloft {

Lease::Lease(const Retention& retention, ReadCostModel& read_costs, HitAccounting& accounting,
             std::shared_ptr<const Chain> chain, std::shared_ptr<Hit> hit,
             const LookupParams& params)
    : retention_(retention),
      accounting_(accounting),
      chain_(std::move(chain)),
      start_(params.start),
      hit_(std::move(hit)),
      readers_(params.readers),
      counts_misses_(params.counts_misses),
      last_chunk_tokens_(params.last_chunk_tokens),
      expected_reads_(read_costs, *chain_, *hit_),
      unsettled_(end() - start_) {}

Lease::~Lease() {
  CancelReadAhead();
  if (superseded_ || unsettled_ == 0) return;
  uint32_t unloaded = unsettled_;
  for (uint32_t index = 0; index < positions_.size(); ++index) {
    if (positions_[index].readers_left == 0 || !positions_[index].failure) continue;
    Count(start_ + index);
    --unloaded;
  }
  if (!counts_misses_) return;
  accounting_.CountMiss(chain_->space(), purged() ? Miss::kPurged : Miss::kNotLoaded,
                        uint64_t{unloaded} * chain_->space().spec().chunk_tokens);
}

bool Lease::IsPinned(uint32_t position) {
  MutexLock lock(mutex_);
  return positions_.empty() || positions_[position - start_].readers_left > 0;
}

Pin Lease::SharePin(const FoundChunk& chunk) {
  MutexLock lock(mutex_);
  return chunk.pin ? chunk.pin.Duplicate() : Pin();
}

void Lease::Own(std::shared_ptr<ReadAhead> read_ahead) {
  MutexLock lock(mutex_);
  read_ahead_ = std::move(read_ahead);
}

void Lease::CancelReadAhead() {
  MutexLock lock(mutex_);
  if (read_ahead_ != nullptr) read_ahead_->cancelled = true;
}

void Lease::Supersede() {
  MutexLock lock(mutex_);
  superseded_ = true;
}

bool Lease::Settle(uint32_t start, uint32_t arrived_end, uint32_t end, Miss failure) {
  std::vector<FoundChunk>& chunks = hit_->chunks;
  auto found = std::ranges::lower_bound(chunks, chain_->Index(start, 0), {}, &FoundChunk::index);
  MutexLock lock(mutex_);
  if (positions_.empty()) ListPositions();
  for (uint32_t at = start; at < end; ++at) {
    Position& position = positions_[at - start_];
    if (position.readers_left > 0) {
      if (at >= arrived_end && !position.failure) position.failure = failure;
      if (--position.readers_left == 0) {
        --unsettled_;
        Count(at);
      }
    }
    for (; found != chunks.end() && found->index < chain_->Index(at + 1, 0); ++found) {
      if (position.readers_left > 0) continue;
      found->pin = {};
      found->tier_pin = nullptr;
    }
  }
  return unsettled_ == 0;
}

void Lease::Count(uint32_t at) const {
  const Position& position = positions_[at - start_];
  const bool is_short = last_chunk_tokens_ > 0 && at + 1 == chain_->positions();
  const uint64_t tokens = is_short ? last_chunk_tokens_ : chain_->space().spec().chunk_tokens;
  if (!counts_misses_) accounting_.CountLookup(chain_->space(), tokens);
  if (position.failure) {
    accounting_.CountMiss(chain_->space(), *position.failure, tokens);
  } else {
    accounting_.CountHit(chain_->space(), position.level, tokens);
  }
}

void Lease::ListPositions() {
  positions_.assign(end() - start_, {.readers_left = readers_});
  if (!hit_->below_pool) return;
  for (const FoundChunk& found : hit_->chunks) {
    Level& level = positions_[chain_->At(found.index).position - start_].level;
    level = std::max(level, found.level);
  }
}

}  // namespace kvloft
