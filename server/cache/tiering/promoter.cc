#include "server/cache/tiering/promoter.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace kvloft {
namespace {

// Each limit in bytes still admits one chunk of any size.
constexpr uint64_t kOverflowBytes = 16 * kMiB;
constexpr uint64_t kWindowsPerTier = 4;
constexpr size_t kMaxQueuedReadAheads = 256;

}  // namespace

struct Promoter::Promotion {
  static constexpr uint32_t kMaxRereads = 2;

  struct Waiting {
    std::weak_ptr<Waiter> waiter;
    size_t tag;
  };

  bool Abandoned() const {
    return std::ranges::all_of(waiters, [](const Waiting& w) { return w.waiter.expired(); });
  }

  InflightGuard inflight;
  ChunkInfo chunk;
  std::vector<Waiting> waiters;  // Under the promoter's lock.
  // The rest belongs to the one step that is running.
  Miss failure = Miss::kEvicted;
  uint32_t rereads = 0;      // Retries at a tier whose copy was damaged.
  Level level = kPoolLevel;  // The tier that was last read.
  bool reading = false;      // Whether it counts among that tier's reads.
  std::shared_ptr<LoadedChunk> loaded;
  // The same pages, for the TierGuard. If the read hangs, they stay allocated without counting as
  // in flight.
  PagesOwner pages_owner;
};

// Counts one chunk's memory against its tier's queue, from the start of its read until the last
// load has released it. Returning that memory may unblock waiting promotions, so the destructor
// takes the promoter's lock and pumps the queues. It must therefore never be destroyed under that
// lock.
class Promoter::InflightChunk {
 public:
  // With the promoter's lock held. `counter` is one of the queue's two counts of bytes in flight.
  InflightChunk(Promoter& promoter, std::shared_ptr<LoadedChunk> chunk, uint64_t size_bytes,
                uint64_t& counter)
      : promoter_(promoter), chunk_(std::move(chunk)), size_bytes_(size_bytes), counter_(counter) {
    counter_ += size_bytes_;
  }
  InflightChunk(const InflightChunk&) = delete;
  InflightChunk& operator=(const InflightChunk&) = delete;
  ~InflightChunk() {
    chunk_ = nullptr;
    MutexLock lock(promoter_.mutex_);
    counter_ -= size_bytes_;
    promoter_.Pump();
  }

 private:
  Promoter& promoter_;
  std::shared_ptr<LoadedChunk> chunk_;
  const uint64_t size_bytes_;
  uint64_t& counter_;
};

bool Promoter::TierQueue::Full() const {
  // Without a second read, the tier would pause after each large chunk.
  if (reading_chunks == 1 && reading_bytes <= max_paired_bytes) return false;
  return reading_bytes >= max_reading_bytes || reading_chunks >= kWindowsPerTier * window_chunks;
}

bool Promoter::TierQueue::TakesReadAhead() const {
  return waiting.empty() && !Full() && 2 * inflight_pool_bytes < window_bytes &&
         4 * reading_chunks < window_chunks;
}

Promoter::Promoter(TierStack& tiers, ReadVerifier& verifier, const Retention& retention,
                   Feedback& feedback, Runtime& runtime)
    : tiers_(tiers),
      verifier_(verifier),
      retention_(retention),
      feedback_(feedback),
      runtime_(runtime),
      windows_(tiers.end_level()),
      queues_(tiers.end_level()) {}

void Promoter::SetWindow(Level level, Window wanted) {
  const uint64_t pool_bytes = tiers_.pool().memory().size();
  // A distant tier hides its latency only if much of a prefix is asked for at once.
  const bool distant = level != kPoolLevel && tiers_.traits(level).high_latency;
  const uint64_t share_bytes = pool_bytes / (distant ? 2 : 4);
  MutexLock lock(mutex_);
  TierQueue& queue = queues_[level];
  queue.window_bytes = wanted.size_bytes;
  queue.window_chunks = windows_[level].chunks = wanted.chunks;
  queue.max_reading_bytes = std::min(kWindowsPerTier * wanted.size_bytes, share_bytes);
  queue.max_paired_bytes = pool_bytes / 2;
  windows_[level].size_bytes = std::min(wanted.size_bytes, share_bytes);
  feedback_.read_costs.SetLimits(level, {.window_bytes = windows_[level].size_bytes,
                                         .window_chunks = wanted.chunks,
                                         .reading_bytes = queue.max_reading_bytes});
}

void Promoter::Fetch(const ChunkInfo& chunk, const std::shared_ptr<Waiter>& waiter, size_t tag) {
  MutexLock lock(mutex_);
  if (const auto found = promotions_.find(chunk.id); found != promotions_.end()) {
    found->second->waiters.push_back({waiter, tag});
    return;
  }
  const PromotionPtr promotion = NewPromotion(chunk);
  promotion->waiters.push_back({waiter, tag});
  if (StartFromPool(promotion)) return;
  Enqueue(promotion, 1, waiter.get());
  Pump();
}

std::shared_ptr<ReadAhead> Promoter::Prefetch(std::vector<ChunkInfo> chunks) {
  MutexLock lock(mutex_);
  std::erase_if(read_ahead_, [](const QueuedReadAhead& q) { return q.list->cancelled.load(); });
  if (chunks.empty() || read_ahead_.size() == kMaxQueuedReadAheads) return nullptr;
  auto list = std::make_shared<ReadAhead>();
  list->chunks = std::move(chunks);
  read_ahead_.push_back({list});
  Pump();
  return list;
}

void Promoter::Stop() {
  MutexLock lock(mutex_);
  read_ahead_.clear();
}

Promoter::PromotionPtr Promoter::NewPromotion(const ChunkInfo& chunk) {
  return promotions_[chunk.id] = std::make_shared<Promotion>(
             Promotion{.inflight = runtime_.inflight.Begin(), .chunk = chunk});
}

// Queues the promotion at the first tier from `from` on that can deliver it, or fails it. With no
// `asker` it is a retry, which has waited once already and goes to the front.
void Promoter::Enqueue(const PromotionPtr& promotion, Level from, Waiter* asker) {
  const Level level = tiers_.FindBelowPool(promotion->chunk.id, from);
  if (level < tiers_.end_level()) {
    uint64_t finish_time = queues_[level].virtual_time;
    if (asker != nullptr) {
      asker->finish_times_.resize(tiers_.end_level());
      // Order by virtual finish time. With start times, a stream of new loads would starve the
      // older ones.
      finish_time =
          std::max(finish_time, asker->finish_times_[level]) + promotion->chunk.size_bytes;
      asker->finish_times_[level] = finish_time;
    }
    queues_[level].waiting.emplace(finish_time, promotion);
    return;
  }
  if (promotion->failure == Miss::kEvicted && tiers_.HeldByTierThatIsDown(promotion->chunk.id)) {
    promotion->failure = Miss::kTierDown;
  }
  runtime_.workers.Post([this, promotion] { Finish(promotion, false); });
}

void Promoter::Pump() {
  for (Level level = 1; level < tiers_.end_level(); ++level) PumpQueue(level);
  for (auto queued = read_ahead_.begin(); queued != read_ahead_.end() && PumpReadAhead(*queued);) {
    const bool ended = queued->list->cancelled || queued->next == queued->list->chunks.size();
    queued = ended ? read_ahead_.erase(queued) : queued + 1;
  }
}

// Starts as many waiting promotions as the limits allow. It stops early only while the queue has a
// chunk in flight, whose end pumps again.
void Promoter::PumpQueue(Level level) {
  TierQueue& queue = queues_[level];
  for (; !queue.waiting.empty();
       queue.virtual_time = queue.waiting.extract(queue.waiting.begin()).key()) {
    const PromotionPtr& promotion = queue.waiting.begin()->second;
    if (promotion->Abandoned()) {
      promotions_.erase(promotion->chunk.id);
    } else if (StartFromPool(promotion)) {
      continue;
    } else if (tiers_.FindBelowPool(promotion->chunk.id, level) != level) {
      Enqueue(promotion, level + 1);
    } else if (queue.Full()) {
      return;
    } else if (AllocError refusal{}; !StartFromTier(promotion, level, refusal)) {
      // The room that others give back is of no use to a tenant that is at its quota.
      if ((refusal == AllocError::kFull && queue.inflight_pool_bytes > 0) ||
          queue.inflight_overflow_bytes >= kOverflowBytes)
        return;
      if (!StartInOverflow(promotion, level)) return;
    }
  }
}

// False if the pool has no room for now.
bool Promoter::PumpReadAhead(QueuedReadAhead& queued) {
  if (queued.waits_for != kPoolLevel && !queues_[queued.waits_for].TakesReadAhead()) return true;
  for (; !queued.list->cancelled && queued.next < queued.list->chunks.size(); ++queued.next) {
    const ChunkInfo& chunk = queued.list->chunks[queued.next];
    if (promotions_.contains(chunk.id) || tiers_.pool().arena().Contains(chunk.id)) continue;
    const Level level = tiers_.FindBelowPool(chunk.id);
    if (level == tiers_.end_level()) continue;
    queued.waits_for = level;
    if (!queues_[level].TakesReadAhead()) return true;
    AllocError refusal{};
    if (StartFromTier(NewPromotion(chunk), level, refusal)) continue;
    promotions_.erase(chunk.id);
    if (refusal == AllocError::kFull && queues_[level].inflight_pool_bytes > 0) return false;
    queued.list->cancelled = true;
  }
  return true;
}

bool Promoter::StartFromPool(const PromotionPtr& promotion) {
  Pin pin = tiers_.pool().arena().Find(promotion->chunk.id);
  if (!pin) return false;
  runtime_.workers.Post([this, promotion, pin = std::move(pin)]() mutable {
    VerifyInPool(promotion, std::move(pin));
  });
  return true;
}

// False if the pool has no room.
bool Promoter::StartFromTier(const PromotionPtr& promotion, Level level, AllocError& refusal) {
  Origin& origin = promotion->chunk.origin;
  origin = retention_.NewOrigin(origin.tenant, origin.name);  // Accept sets the true origin.
  Pin pin =
      tiers_.pool().arena().Allocate(promotion->chunk, {.segment = Segment::kProbation}, &refusal);
  if (!pin) return false;
  BeginRead(*promotion, level, {.pages = tiers_.pool().Pages(pin), .pin = std::move(pin)},
            queues_[level].inflight_pool_bytes);
  if (tiers_.pool().IsAllocated(promotion->loaded->pin)) {
    Read(promotion);
    return true;
  }
  runtime_.workers.Post([this, promotion] {
    if (tiers_.pool().EnsureAllocated(promotion->loaded->pin).ok()) return Read(promotion);
    promotion->loaded->pin = {};
    ReadIntoOverflow(promotion);
  });
  return true;
}

// False if it must wait for an overflow buffer of this queue to be released. If there is no memory
// and no such buffer, the promotion fails.
bool Promoter::StartInOverflow(const PromotionPtr& promotion, Level level) {
  TierQueue& queue = queues_[level];
  MemoryBudget::Claim memory = MemoryBudget::OfProcess().TakeForBuffer(promotion->chunk.size_bytes);
  if (memory == nullptr) {
    if (queue.inflight_overflow_bytes > 0) return false;
    promotion->failure = Miss::kIoError;
    runtime_.workers.Post([this, promotion] { Finish(promotion, false); });
    return true;
  }
  BeginRead(*promotion, level, {.overflow_memory = std::move(memory)},
            queue.inflight_overflow_bytes);
  runtime_.workers.Post([this, promotion] { ReadIntoOverflow(promotion); });
  return true;
}

void Promoter::ReadIntoOverflow(const PromotionPtr& promotion) {
  absl::StatusOr<Mapping> memory =
      Mapping::Anonymous(PagesFor(promotion->chunk.size_bytes) * kPageBytes);
  if (!memory.ok()) {
    promotion->failure = Miss::kIoError;
    promotion->pages_owner.Reset();
    return Finish(promotion, false);
  }
  promotion->loaded->pages = {memory->bytes()};
  promotion->loaded->overflow = *std::move(memory);
  Read(promotion);
}

// Gives the promotion the memory to read into, and counts it as in flight.
void Promoter::BeginRead(Promotion& promotion, Level level, LoadedChunk loaded,
                         uint64_t& inflight_bytes) {
  const uint64_t size_bytes = promotion.chunk.size_bytes;
  queues_[level].reading_bytes += size_bytes;
  ++queues_[level].reading_chunks;
  const auto owner = std::make_shared<LoadedChunk>(std::move(loaded));
  promotion.level = level;
  promotion.reading = true;
  promotion.pages_owner = PagesOwner(owner);
  // An aliasing pointer: it points to the chunk, and owns the InflightChunk.
  promotion.loaded = {std::make_shared<InflightChunk>(*this, owner, size_bytes, inflight_bytes),
                      owner.get()};
}

void Promoter::EndRead(Promotion& promotion) {
  if (!std::exchange(promotion.reading, false)) return;
  TierQueue& queue = queues_[promotion.level];
  queue.reading_bytes -= promotion.chunk.size_bytes;
  --queue.reading_chunks;
}

void Promoter::VerifyInPool(const PromotionPtr& promotion, Pin pin) {
  std::vector<Bytes> pages = tiers_.pool().Pages(pin);
  const bool trusted = pin.trusted();
  if (trusted || (pin.chunk().size_bytes == promotion->chunk.size_bytes &&
                  tiers_.pool().EnsureAllocated(pin).ok() &&
                  Checksum(pin.chunk(), pages) == pin.placement().checksum)) {
    if (!trusted) pin.Trust();
    promotion->loaded = std::make_shared<LoadedChunk>(
        LoadedChunk{.pages = std::move(pages), .pin = std::move(pin), .just_verified = !trusted});
    return Finish(promotion, true);
  }
  promotion->failure = Miss::kDamaged;
  verifier_.DropFromPool(pin);
  pin = {};
  MutexLock lock(mutex_);
  Enqueue(promotion, 1);
  Pump();
}

void Promoter::Read(const PromotionPtr& promotion) {
  const ReadMeter::Read read = feedback_.read_costs.BeginRead(promotion->level, promotion->chunk);
  tiers_.guard(promotion->level)
      .Read(promotion->chunk, promotion->loaded->pages, std::move(promotion->pages_owner),
            [this, promotion, read](absl::StatusOr<ReadResult> result) {
              feedback_.read_costs.EndRead(promotion->level, promotion->chunk.id, read,
                                           result.ok());
              tiers_.counters(promotion->level)
                  .read_latency.Record(runtime_.clock.Now() - read.began);
              if (result.ok() && result->verified_bytes > 0) return VerifyRead(promotion, result);
              runtime_.workers.Post([this, promotion, result = std::move(result)] {
                if (result.ok()) StartNextRead(*promotion);
                VerifyRead(promotion, result);
              });
            });
}

// This runs before the checksum. Otherwise a tier that has room for only one large read would idle
// during it.
void Promoter::StartNextRead(Promotion& ended) {
  MutexLock lock(mutex_);
  EndRead(ended);
  Pump();
}

void Promoter::VerifyRead(const PromotionPtr& promotion, const absl::StatusOr<ReadResult>& result) {
  const std::optional<Miss> failure = verifier_.VerifyTierRead(promotion->level, promotion->chunk,
                                                               promotion->loaded->pages, result);
  if (!failure) return Accept(promotion, *result);
  if (failure != Miss::kEvicted) promotion->failure = *failure;
  // The tier may have another copy, as a shared one does once somebody has stored it again.
  const bool again = failure == Miss::kDamaged && promotion->rereads++ < Promotion::kMaxRereads;
  TryFrom(promotion, promotion->level + (again ? 0 : 1));
}

// The bytes are right, but may have been purged or have expired during the read.
void Promoter::Accept(const PromotionPtr& promotion, const ReadResult& result) {
  const Origin& expected = promotion->chunk.origin;
  const bool tagged_right =
      result.origin.tenant == expected.tenant && result.origin.name == expected.name;
  const Liveness liveness = tagged_right ? retention_.Judge(result.origin) : Liveness::kPurged;
  if (liveness != Liveness::kLive) {
    for (const Bytes& span : promotion->loaded->pages) std::memset(span.data(), 0, span.size());
    promotion->failure = liveness == Liveness::kExpired || liveness == Liveness::kClockInDoubt
                             ? Miss::kExpired
                             : Miss::kPurged;
    return TryFrom(promotion, promotion->level + 1);
  }
  promotion->loaded->just_verified = true;
  if (const Pin& pin = promotion->loaded->pin) {
    pin.SetOrigin(result.origin);
    tiers_.pool().Seal(pin, result.checksum);
    tiers_.pool().arena().Publish(pin);
    tiers_.counters(kPoolLevel).written_bytes += promotion->chunk.size_bytes;
  }
  Finish(promotion, true);
}

// Retries with fresh pages, because a read that has timed out may still land in the old ones.
void Promoter::TryFrom(const PromotionPtr& promotion, Level level) {
  promotion->loaded = nullptr;
  MutexLock lock(mutex_);
  EndRead(*promotion);
  Enqueue(promotion, level);
  Pump();
}

void Promoter::Finish(const PromotionPtr& promotion, bool arrived) {
  std::shared_ptr<const LoadedChunk> loaded = std::move(promotion->loaded);
  if (!arrived) loaded = nullptr;
  if (!arrived && promotion->failure == Miss::kDamaged) {
    feedback_.accesses.RecordDamaged(promotion->chunk);
  }
  if (!arrived && promotion->failure == Miss::kEvicted) {
    promotion->failure =
        feedback_.accounting.removal_reasons().Of(promotion->chunk.id).value_or(Miss::kEvicted);
  }
  std::vector<Promotion::Waiting> waiters;
  {
    MutexLock lock(mutex_);
    EndRead(*promotion);
    waiters.swap(promotion->waiters);
    promotions_.erase(promotion->chunk.id);
    Pump();
  }
  for (size_t i = 0; i < waiters.size(); ++i) {
    if (const std::shared_ptr<Waiter> waiter = waiters[i].waiter.lock()) {
      // The last waiter gets our reference, so that no pin is left once its load has been answered.
      waiter->Arrived(waiters[i].tag,
                      i + 1 == waiters.size() ? std::exchange(loaded, nullptr) : loaded,
                      promotion->failure);
    }
  }
}

}  // namespace kvloft
