#include "server/cache/tiering/cascade.h"

#include <algorithm>

#include "common/memory_budget.h"

namespace kvloft {
namespace {

// Writes under way pin their chunks, so they are limited to an eighth of the pool.
constexpr uint64_t kWritingShareOfPool = 8;
constexpr uint64_t kMaxChainedIds = uint64_t{1} << 21;

}  // namespace

// The chunks of one store that are to be written.
struct Cascade::Job {
  InflightGuard inflight;  // Released once the last callback has left the cascade.
  std::shared_ptr<const Chain> chain;
  uint32_t request = 0;
  std::vector<size_t> unwritten;  // Indexes into the chain, tail first.
  size_t writing = 0;
  uint64_t chain_bytes = 0;  // 0 until the job has begun.
  // Pins on the chunks before the next write. Without them a long chain's tail would evict its
  // head.
  std::vector<std::unique_ptr<TierPin>> tier_pins;
  size_t pinned_end = 0;
};

Cascade::Cascade(TierStack& tiers, Level level, TierAdmission& admission, AccessTracker& accesses,
                 TimedPins& timed_pins, const Clock& clock)
    : pool_(tiers.pool()),
      admission_(admission),
      accesses_(accesses),
      timed_pins_(timed_pins),
      clock_(clock),
      level_(level),
      tier_(tiers.tier(level)),
      guard_(tiers.guard(level)),
      counters_(tiers.counters(level)) {}

void Cascade::Add(std::shared_ptr<const Chain> chain, uint32_t request, InflightGuard inflight) {
  if (guard_.config().read_only) return;
  auto job = std::make_shared<Job>(
      Job{.inflight = std::move(inflight), .chain = std::move(chain), .request = request});
  const absl::Span<const ChunkId> ids = job->chain->ids();
  for (size_t index = ids.size(); index-- > 0;) {
    if (tier_.Contains(ids[index])) continue;
    // An unsealed chunk belongs to another store, which will cascade it once it is sealed.
    const Pin pin = pool_.arena().Find(ids[index]);
    if (pin && pin.sealed()) job->unwritten.push_back(index);
  }
  const TierState state = tier_.State();
  MutexLock lock(mutex_);
  limits_ = {state.capacity_bytes, state.window_bytes, state.window_chunks};
  // Only what the pool holds can still be written, so this bounds the backlog.
  if (queued_bytes_ > pool_.memory().size() / 2 * 3) DropEvicted();
  const bool overflows = chained_ids_ > MemoryBudget::OfProcess().ScaledBound(kMaxChainedIds);
  std::erase_if(job->unwritten, [&](size_t index) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (queued_.contains(ids[index]) || tier_.Contains(ids[index])) return true;
    if (!overflows && guard_.writable()) return false;
    dropped_.Add(overflows ? CascadeDrop::kBacklog : CascadeDrop::kTierDown, 1);
    return true;
  });
  if (!job->unwritten.empty()) Admit(*job);
  if (job->unwritten.empty()) return;
  for (const size_t index : job->unwritten) {
    queued_.insert(ids[index]);
    queued_bytes_ += job->chain->At(index).size_bytes;
  }
  chained_ids_ += ids.size();
  jobs_.push_back(std::move(job));
  Pump();
}

// Cuts the job down to the leading chunks that the admission policy accepts.
void Cascade::Admit(Job& job) {
  const Chain& chain = *job.chain;
  std::vector<size_t>& unwritten = job.unwritten;
  uint64_t size_bytes = 0;
  for (const size_t index : unwritten) size_bytes += chain.At(index).size_bytes;
  const ChunkInfo tail = chain.At(unwritten.front());
  const Admission::Verdict verdict = admission_.Judge(
      chain, unwritten, job.request, timed_pins_.WouldPin(level_, tail.id, size_bytes));
  if (verdict.admitted == unwritten.size()) return;
  dropped_.Add(CascadeDrop::kUnread, verdict.unread);
  dropped_.Add(CascadeDrop::kOverBudget, verdict.over_budget);
  const auto admitted = unwritten.end() - static_cast<ptrdiff_t>(verdict.admitted);
  accesses_.RecordFate(chain, chain.At(admitted[-1]).position, tail.position + 1, Fate::kDeclined);
  unwritten.erase(unwritten.begin(), admitted);
}

uint64_t Cascade::MeasureBacklogBytes() {
  MutexLock lock(mutex_);
  if (queued_bytes_ > pool_.memory().size()) DropEvicted();
  return queued_bytes_;
}

// Two writes may always be in flight, even if one chunk fills the window. With only one, the tier
// would idle between them.
bool Cascade::TakesWrite() const {
  return writing_bytes_ < pool_.memory().size() / kWritingShareOfPool &&
         writing_chunks_ < limits_.window_chunks &&
         (writing_bytes_ < limits_.window_bytes || writing_chunks_ < 2);
}

void Cascade::Pump() {
  while (!jobs_.empty() && TakesWrite()) {
    const std::shared_ptr<Job> job = jobs_.front();
    if (job->chain_bytes == 0 && !Begin(*job)) return;
    const ChunkInfo chunk = job->chain->At(job->unwritten.back());
    for (; job->pinned_end < job->unwritten.back(); ++job->pinned_end) {
      if (auto tier_pin = tier_.TryPin(job->chain->ids()[job->pinned_end]))
        job->tier_pins.push_back(std::move(tier_pin));
    }
    ++job->pinned_end;
    job->unwritten.pop_back();
    if (job->unwritten.empty()) jobs_.pop_front();
    Write(job, chunk);
    EndIfDone(*job);
  }
}

// False if the chains under way hold so much of the tier that this one's head might be refused.
bool Cascade::Begin(Job& job) {
  const Namespace& space = job.chain->space();
  uint64_t chain_bytes = 0;
  for (const GroupSpec& group : space.spec().groups) {
    chain_bytes += group.chunk_bytes * (job.chain->ids().size() / space.groups());
  }
  if (begun_chain_bytes_ > 0 && begun_chain_bytes_ + chain_bytes > limits_.capacity_bytes / 2)
    return false;
  job.chain_bytes = chain_bytes;
  begun_chain_bytes_ += chain_bytes;
  return true;
}

void Cascade::Write(const std::shared_ptr<Job>& job, const ChunkInfo& chunk) {
  Pin pin = pool_.arena().Find(chunk.id);
  if (const bool down = !guard_.writable(); down || !pin || !pin.sealed()) {
    dropped_.Add(down ? CascadeDrop::kTierDown : CascadeDrop::kBacklog, 1);
    return Unqueue(chunk);
  }
  ++job->writing;
  ++writing_chunks_;
  writing_bytes_ += chunk.size_bytes;
  const ChunkInfo stored = pin.chunk();
  const uint64_t checksum = pin.placement().checksum;
  std::vector<Bytes> pages = pool_.Pages(pin);
  guard_.Write(
      stored, checksum, std::move(pages), PagesOwner(std::make_shared<Pin>(std::move(pin))),
      [this, job, chunk, began = clock_.Now()](absl::StatusOr<std::unique_ptr<TierPin>> tier_pin) {
        if (tier_pin.ok()) counters_.write_latency.Record(clock_.Now() - began);
        Written(*job, chunk, std::move(tier_pin));
      });
}

void Cascade::Written(Job& job, const ChunkInfo& chunk,
                      absl::StatusOr<std::unique_ptr<TierPin>> tier_pin) {
  MutexLock lock(mutex_);
  if (tier_pin.ok()) {
    counters_.written_bytes += chunk.size_bytes;
    job.tier_pins.push_back(*std::move(tier_pin));
    timed_pins_.Arrived(level_, chunk.id);
  } else if (absl::IsResourceExhausted(tier_pin.status())) {
    dropped_.Add(CascadeDrop::kTierFull, 1);
  } else if (absl::IsAborted(tier_pin.status())) {
    dropped_.Add(CascadeDrop::kBacklog, 1);
  } else if (absl::IsDeadlineExceeded(tier_pin.status())) {
    dropped_.Add(CascadeDrop::kTierDown, 1);
  } else {
    ++counters_.io_errors;
    dropped_.Add(CascadeDrop::kIoError, 1);
  }
  --job.writing;
  --writing_chunks_;
  writing_bytes_ -= chunk.size_bytes;
  Unqueue(chunk);
  EndIfDone(job);
  Pump();
}

void Cascade::EndIfDone(Job& job) {
  if (job.writing > 0 || !job.unwritten.empty()) return;
  // The chain was written head first, which would have its head evicted first. Touch reverses that.
  if (job.chain_bytes > 0) tier_.Touch(job.chain->ids(), accesses_.Recall(*job.chain));
  begun_chain_bytes_ -= job.chain_bytes;
  chained_ids_ -= job.chain->ids().size();
  job.tier_pins.clear();
}

void Cascade::DropEvicted() {
  for (const std::shared_ptr<Job>& job : jobs_) {
    std::erase_if(job->unwritten, [&](size_t index) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      const ChunkInfo chunk = job->chain->At(index);
      if (pool_.arena().Contains(chunk.id)) return false;
      dropped_.Add(CascadeDrop::kBacklog, 1);
      Unqueue(chunk);
      return true;
    });
    EndIfDone(*job);
  }
  std::erase_if(jobs_, [](const std::shared_ptr<Job>& job) { return job->unwritten.empty(); });
}

void Cascade::Unqueue(const ChunkInfo& chunk) {
  queued_.erase(chunk.id);
  queued_bytes_ -= chunk.size_bytes;
}

}  // namespace kvloft
