#include "server/cache/tiering/cascade.h"

#include <algorithm>

#include "common/memory_budget.h"

namespace kvloft {
namespace {

// Writes under way pin their chunks, so they are kept to this part of the pool.
constexpr uint64_t kWritingShareOfPool = 8;
constexpr uint64_t kMaxChainedIds = uint64_t{1} << 21;

}  // namespace

struct Cascade::Job {
  InflightGuard ticket;  // Ends with the job, so after the last callback has left the cascade.
  std::shared_ptr<const Chain> chain;
  uint32_t request = 0;
  std::vector<size_t> unwritten;  // Indexes into the chain, tail first.
  size_t writing = 0;
  uint64_t chain_bytes = 0;  // From when it has begun.
  // On what lies before the next write, or a long chain's tail would evict its own head.
  std::vector<std::unique_ptr<TierPin>> holds;
  size_t held_end = 0;
};

Cascade::Cascade(Hierarchy& hierarchy, Level level)
    : hierarchy_(hierarchy),
      level_(level),
      tier_(hierarchy.tier(level)),
      guard_(hierarchy.guard(level)),
      counters_(hierarchy.counters[level]) {}

void Cascade::Add(std::shared_ptr<const Chain> chain, uint32_t request, InflightGuard ticket) {
  if (guard_.config().read_only) return;
  auto job = std::make_shared<Job>(
      Job{.ticket = std::move(ticket), .chain = std::move(chain), .request = request});
  const absl::Span<const ChunkId> ids = job->chain->ids();
  for (size_t index = ids.size(); index-- > 0;) {
    if (tier_.Contains(ids[index])) continue;
    // The store that will seal a chunk cascades it too.
    const Pin pin = hierarchy_.pool.arena().Find(ids[index]);
    if (pin && pin.sealed()) job->unwritten.push_back(index);
  }
  const TierState state = tier_.State();
  MutexLock lock(mutex_);
  limits_ = {state.capacity_bytes, state.window_bytes, state.window_chunks};
  // Only what the pool holds can still be written, so this bounds the backlog.
  if (queued_bytes_ > hierarchy_.pool.memory().size() / 2 * 3) DropEvicted();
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

// Leaves the job the leading chunks that the tier is to be sent.
void Cascade::Admit(Job& job) {
  const Chain& chain = *job.chain;
  std::vector<size_t>& unwritten = job.unwritten;
  uint64_t size_bytes = 0;
  for (const size_t index : unwritten) size_bytes += chain.At(index).size_bytes;
  const ChunkInfo tail = chain.At(unwritten.front());
  const Admission::Verdict verdict = hierarchy_.admissions[level_ - 1].Judge(
      chain, unwritten, job.request, hierarchy_.timed_pins.WouldKeep(level_, tail.id, size_bytes));
  if (verdict.admitted == unwritten.size()) return;
  dropped_.Add(CascadeDrop::kUnread, verdict.unread);
  dropped_.Add(CascadeDrop::kOverBudget, verdict.over_budget);
  const auto admitted = unwritten.end() - static_cast<ptrdiff_t>(verdict.admitted);
  hierarchy_.access_tracker.NoteFate(chain, chain.At(admitted[-1]).position, tail.position + 1,
                                     Fate::kDeclined);
  unwritten.erase(unwritten.begin(), admitted);
}

uint64_t Cascade::MeasureBacklogBytes() {
  MutexLock lock(mutex_);
  if (queued_bytes_ > hierarchy_.pool.memory().size()) DropEvicted();
  return queued_bytes_;
}

// A chunk as large as the window has a second beside it, or the tier would pause between the two.
bool Cascade::TakesWrite() const {
  return writing_bytes_ < hierarchy_.pool.memory().size() / kWritingShareOfPool &&
         writing_chunks_ < limits_.window_chunks &&
         (writing_bytes_ < limits_.window_bytes || writing_chunks_ < 2);
}

void Cascade::Pump() {
  while (!jobs_.empty() && TakesWrite()) {
    const std::shared_ptr<Job> job = jobs_.front();
    if (job->chain_bytes == 0 && !Begin(*job)) return;
    const ChunkInfo chunk = job->chain->At(job->unwritten.back());
    for (; job->held_end < job->unwritten.back(); ++job->held_end) {
      if (auto hold = tier_.TryPin(job->chain->ids()[job->held_end]))
        job->holds.push_back(std::move(hold));
    }
    ++job->held_end;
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
  Pin pin = hierarchy_.pool.arena().Find(chunk.id);
  if (const bool down = !guard_.writable(); down || !pin || !pin.sealed()) {
    dropped_.Add(down ? CascadeDrop::kTierDown : CascadeDrop::kBacklog, 1);
    return Unqueue(chunk);
  }
  ++job->writing;
  ++writing_chunks_;
  writing_bytes_ += chunk.size_bytes;
  const ChunkInfo stored = pin.chunk();
  const uint64_t checksum = pin.placement().checksum;
  std::vector<Bytes> pages = hierarchy_.pool.Pages(pin);
  guard_.Write(stored, checksum, std::move(pages), std::make_shared<Pin>(std::move(pin)),
               [this, job, chunk,
                began = hierarchy_.clock.Now()](absl::StatusOr<std::unique_ptr<TierPin>> hold) {
                 if (hold.ok()) counters_.write_latency.Record(hierarchy_.clock.Now() - began);
                 Written(*job, chunk, std::move(hold));
               });
}

void Cascade::Written(Job& job, const ChunkInfo& chunk,
                      absl::StatusOr<std::unique_ptr<TierPin>> hold) {
  MutexLock lock(mutex_);
  if (hold.ok()) {
    counters_.written_bytes += chunk.size_bytes;
    job.holds.push_back(*std::move(hold));
    hierarchy_.timed_pins.Arrived(level_, chunk.id);
  } else if (absl::IsResourceExhausted(hold.status())) {
    dropped_.Add(CascadeDrop::kTierFull, 1);
  } else if (absl::IsAborted(hold.status())) {
    dropped_.Add(CascadeDrop::kBacklog, 1);
  } else if (absl::IsDeadlineExceeded(hold.status())) {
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
  // It was written head first.
  if (job.chain_bytes > 0)
    tier_.Touch(job.chain->ids(), hierarchy_.access_tracker.Recall(*job.chain));
  begun_chain_bytes_ -= job.chain_bytes;
  chained_ids_ -= job.chain->ids().size();
  job.holds.clear();
}

void Cascade::DropEvicted() {
  for (const std::shared_ptr<Job>& job : jobs_) {
    std::erase_if(job->unwritten, [&](size_t index) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      const ChunkInfo chunk = job->chain->At(index);
      if (hierarchy_.pool.arena().Contains(chunk.id)) return false;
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
