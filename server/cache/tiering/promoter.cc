#include "server/cache/tiering/promoter.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "server/cache/tiering/verify_read.h"

namespace kvloft {
namespace {

// Limits in bytes allow one chunk of any size.
constexpr uint64_t kOverflowBytes = 16 * kMiB;
constexpr uint64_t kWindowsPerLane = 4;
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

  InflightGuard ticket;
  ChunkInfo chunk;
  std::vector<Waiting> waiters;  // Under the promoter's lock.
  // The rest belongs to the one step that is running.
  Miss failure = Miss::kEvicted;
  uint32_t rereads = 0;      // Of a tier whose copy was damaged.
  Level level = kPoolLevel;  // The tier that was last read.
  bool reading = false;      // It counts among that lane's reads.
  std::shared_ptr<Resident> resident;
  // Owns the same pages without counting as lent, for a read that hangs to keep.
  TierGuard::PagesOwner pages_owner;
};

bool Promoter::Lane::Full() const {
  // Without a second read, the tier would pause after each large chunk.
  if (reading_chunks == 1 && reading_bytes <= max_paired_bytes) return false;
  return reading_bytes >= max_reading_bytes || reading_chunks >= kWindowsPerLane * window_chunks;
}

bool Promoter::Lane::TakesReadAhead() const {
  return waiting.empty() && !Full() && 2 * lent_pool_bytes < window_bytes &&
         4 * reading_chunks < window_chunks;
}

Promoter::Promoter(Hierarchy& hierarchy)
    : hierarchy_(hierarchy), windows_(hierarchy.end_level()), lanes_(hierarchy.end_level()) {}

void Promoter::SetWindow(Level level, Window wanted) {
  const uint64_t pool_bytes = hierarchy_.pool.memory().size();
  // A distant tier hides its latency only if much of a prefix is asked for at once.
  const bool distant = level != kPoolLevel && hierarchy_.reach(level) == TierScope::kShared;
  const uint64_t share_bytes = pool_bytes / (distant ? 2 : 4);
  MutexLock lock(mutex_);
  Lane& lane = lanes_[level];
  lane.window_bytes = wanted.size_bytes;
  lane.window_chunks = windows_[level].chunks = wanted.chunks;
  lane.max_reading_bytes = std::min(kWindowsPerLane * wanted.size_bytes, share_bytes);
  lane.max_paired_bytes = pool_bytes / 3;
  windows_[level].size_bytes = std::min(wanted.size_bytes, share_bytes);
  hierarchy_.read_costs.SetLimits(level, {.window_bytes = windows_[level].size_bytes,
                                          .window_chunks = wanted.chunks,
                                          .reading_bytes = lane.max_reading_bytes});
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
             Promotion{.ticket = hierarchy_.activity.Issue(), .chunk = chunk});
}

// Puts it in the lane of the first tier from `from` on that can deliver it, or ends it. Without
// an `asker` it has waited elsewhere, and is among the next.
void Promoter::Enqueue(const PromotionPtr& promotion, Level from, Waiter* asker) {
  const Level level = hierarchy_.FindBelowPool(promotion->chunk.id, from);
  if (level < hierarchy_.end_level()) {
    uint64_t turn = lanes_[level].turn;
    if (asker != nullptr) {
      asker->turns_.resize(hierarchy_.end_level());
      // Its end, or new loads would keep the lane's turn from ever moving on.
      turn = std::max(turn, asker->turns_[level]) + promotion->chunk.size_bytes;
      asker->turns_[level] = turn;
    }
    lanes_[level].waiting.emplace(turn, promotion);
    return;
  }
  if (promotion->failure == Miss::kEvicted &&
      hierarchy_.HeldByTierThatIsDown(promotion->chunk.id)) {
    promotion->failure = Miss::kTierDown;
  }
  hierarchy_.workers.Post([this, promotion] { Finish(promotion, false); });
}

void Promoter::Pump() {
  for (Level level = 1; level < hierarchy_.end_level(); ++level) PumpLane(level);
  for (auto queued = read_ahead_.begin(); queued != read_ahead_.end() && PumpReadAhead(*queued);) {
    const bool ended = queued->list->cancelled || queued->next == queued->list->chunks.size();
    queued = ended ? read_ahead_.erase(queued) : queued + 1;
  }
}

// It stops only where the lane has a read or a loan, whose end pumps again.
void Promoter::PumpLane(Level level) {
  Lane& lane = lanes_[level];
  for (; !lane.waiting.empty(); lane.turn = lane.waiting.extract(lane.waiting.begin()).key()) {
    const PromotionPtr& promotion = lane.waiting.begin()->second;
    if (promotion->Abandoned()) {
      promotions_.erase(promotion->chunk.id);
    } else if (StartFromPool(promotion)) {
      continue;
    } else if (hierarchy_.FindBelowPool(promotion->chunk.id, level) != level) {
      Enqueue(promotion, level + 1);
    } else if (lane.Full()) {
      return;
    } else if (AllocError refusal{}; !StartFromTier(promotion, level, refusal)) {
      // The room that others give back is of no use to a tenant that is at its quota.
      if ((refusal == AllocError::kFull && lane.lent_pool_bytes > 0) ||
          lane.lent_overflow_bytes >= kOverflowBytes)
        return;
      if (!StartInOverflow(promotion, level)) return;
    }
  }
}

// False if the pool has no room for now.
bool Promoter::PumpReadAhead(QueuedReadAhead& queued) {
  if (queued.waits_for != kPoolLevel && !lanes_[queued.waits_for].TakesReadAhead()) return true;
  for (; !queued.list->cancelled && queued.next < queued.list->chunks.size(); ++queued.next) {
    const ChunkInfo& chunk = queued.list->chunks[queued.next];
    if (promotions_.contains(chunk.id) || hierarchy_.pool.arena().Contains(chunk.id)) continue;
    const Level level = hierarchy_.FindBelowPool(chunk.id);
    if (level == hierarchy_.end_level()) continue;
    queued.waits_for = level;
    if (!lanes_[level].TakesReadAhead()) return true;
    AllocError refusal{};
    if (StartFromTier(NewPromotion(chunk), level, refusal)) continue;
    promotions_.erase(chunk.id);
    if (refusal == AllocError::kFull && lanes_[level].lent_pool_bytes > 0) return false;
    queued.list->cancelled = true;
  }
  return true;
}

bool Promoter::StartFromPool(const PromotionPtr& promotion) {
  Pin pin = hierarchy_.pool.arena().Find(promotion->chunk.id);
  if (!pin) return false;
  hierarchy_.workers.Post([this, promotion, pin = std::move(pin)]() mutable {
    VerifyInPool(promotion, std::move(pin));
  });
  return true;
}

// False if the pool has no room.
bool Promoter::StartFromTier(const PromotionPtr& promotion, Level level, AllocError& refusal) {
  Origin& origin = promotion->chunk.origin;
  origin = hierarchy_.retention.Stamp(origin.tenant, origin.name);  // Until the true one is read.
  Pin pin = hierarchy_.pool.arena().Allocate(promotion->chunk, Segment::kOnProbation, &refusal);
  if (!pin) return false;
  BeginRead(*promotion, level, {.pages = hierarchy_.pool.Pages(pin), .pin = std::move(pin)},
            lanes_[level].lent_pool_bytes);
  if (hierarchy_.pool.IsBacked(promotion->resident->pin)) {
    Read(promotion);
    return true;
  }
  hierarchy_.workers.Post([this, promotion] {
    if (hierarchy_.pool.Back(promotion->resident->pin).ok()) return Read(promotion);
    promotion->resident->pin = {};
    ReadIntoOverflow(promotion);
  });
  return true;
}

// False if it must wait for a loan of its lane to end. With no memory and no loan, it is a miss.
bool Promoter::StartInOverflow(const PromotionPtr& promotion, Level level) {
  Lane& lane = lanes_[level];
  MemoryBudget::Claim memory = MemoryBudget::OfProcess().TakeForBuffer(promotion->chunk.size_bytes);
  if (memory == nullptr) {
    if (lane.lent_overflow_bytes > 0) return false;
    promotion->failure = Miss::kIoError;
    hierarchy_.workers.Post([this, promotion] { Finish(promotion, false); });
    return true;
  }
  BeginRead(*promotion, level, {.overflow_memory = std::move(memory)}, lane.lent_overflow_bytes);
  hierarchy_.workers.Post([this, promotion] { ReadIntoOverflow(promotion); });
  return true;
}

void Promoter::ReadIntoOverflow(const PromotionPtr& promotion) {
  absl::StatusOr<Mapping> memory =
      Mapping::Anonymous(PagesFor(promotion->chunk.size_bytes) * kPageBytes);
  if (!memory.ok()) {
    promotion->failure = Miss::kIoError;
    promotion->pages_owner = nullptr;
    return Finish(promotion, false);
  }
  promotion->resident->pages = {memory->bytes()};
  promotion->resident->overflow = *std::move(memory);
  Read(promotion);
}

// Lends `resident` to the promotion, which must never drop it under the promoter's lock.
void Promoter::BeginRead(Promotion& promotion, Level level, Resident resident,
                         uint64_t& lent_bytes) {
  const uint64_t size_bytes = promotion.chunk.size_bytes;
  lent_bytes += size_bytes;
  lanes_[level].reading_bytes += size_bytes;
  ++lanes_[level].reading_chunks;
  const auto owner = std::make_shared<Resident>(std::move(resident));
  promotion.level = level;
  promotion.reading = true;
  promotion.pages_owner = owner;
  promotion.resident = {owner.get(),
                        [this, owner = owner, size_bytes, &lent_bytes](Resident* /*same*/) mutable {
                          owner = nullptr;
                          MutexLock lock(mutex_);
                          lent_bytes -= size_bytes;
                          Pump();
                        }};
}

void Promoter::EndRead(Promotion& promotion) {
  if (!std::exchange(promotion.reading, false)) return;
  Lane& lane = lanes_[promotion.level];
  lane.reading_bytes -= promotion.chunk.size_bytes;
  --lane.reading_chunks;
}

void Promoter::VerifyInPool(const PromotionPtr& promotion, Pin pin) {
  std::vector<Bytes> pages = hierarchy_.pool.Pages(pin);
  const bool trusted = pin.trusted();
  if (trusted ||
      (pin.chunk().size_bytes == promotion->chunk.size_bytes && hierarchy_.pool.Back(pin).ok() &&
       Checksum(pin.chunk(), pages) == pin.placement().checksum)) {
    if (!trusted) pin.Trust();
    promotion->resident = std::make_shared<Resident>(
        Resident{.pages = std::move(pages), .pin = std::move(pin), .just_verified = !trusted});
    return Finish(promotion, true);
  }
  promotion->failure = Miss::kDamaged;
  DropDamaged(hierarchy_, pin);
  pin = {};
  MutexLock lock(mutex_);
  Enqueue(promotion, 1);
  Pump();
}

void Promoter::Read(const PromotionPtr& promotion) {
  const ReadMeter::Read read = hierarchy_.read_costs.BeginRead(promotion->level, promotion->chunk);
  hierarchy_.guard(promotion->level)
      .Read(promotion->chunk, promotion->resident->pages, std::move(promotion->pages_owner),
            [this, promotion, read](absl::StatusOr<ReadResult> label) {
              hierarchy_.read_costs.EndRead(promotion->level, promotion->chunk.id, read,
                                            label.ok());
              hierarchy_.counters[promotion->level].read_latency.Record(hierarchy_.clock.Now() -
                                                                        read.began);
              if (label.ok() && label->verified_bytes > 0) return VerifyRead(promotion, label);
              hierarchy_.workers.Post([this, promotion, label = std::move(label)] {
                if (label.ok()) StartNextRead(*promotion);
                VerifyRead(promotion, label);
              });
            });
}

// Before the checksum, or a lane with room for one large chunk would stand still meanwhile.
void Promoter::StartNextRead(Promotion& ended) {
  MutexLock lock(mutex_);
  EndRead(ended);
  Pump();
}

void Promoter::VerifyRead(const PromotionPtr& promotion, const absl::StatusOr<ReadResult>& label) {
  const std::optional<Miss> failure =
      JudgeRead(hierarchy_, promotion->level, promotion->chunk, promotion->resident->pages, label);
  if (!failure) return Accept(promotion, *label);
  if (failure != Miss::kEvicted) promotion->failure = *failure;
  // The tier may have another copy, as a shared one does once somebody has stored it again.
  const bool again = failure == Miss::kDamaged && promotion->rereads++ < Promotion::kMaxRereads;
  TryFrom(promotion, promotion->level + (again ? 0 : 1));
}

// The bytes are right, but may have been purged or have expired during the read.
void Promoter::Accept(const PromotionPtr& promotion, const ReadResult& label) {
  const Origin& expected = promotion->chunk.origin;
  const bool tagged_right =
      label.origin.tenant == expected.tenant && label.origin.name == expected.name;
  const Liveness verdict =
      tagged_right ? hierarchy_.retention.Judge(label.origin) : Liveness::kPurged;
  if (verdict != Liveness::kLive) {
    for (const Bytes& span : promotion->resident->pages) std::memset(span.data(), 0, span.size());
    promotion->failure = verdict == Liveness::kExpired || verdict == Liveness::kClockInDoubt
                             ? Miss::kExpired
                             : Miss::kPurged;
    return TryFrom(promotion, promotion->level + 1);
  }
  promotion->resident->just_verified = true;
  if (const Pin& pin = promotion->resident->pin) {
    pin.Inherit(label.origin);
    hierarchy_.pool.Seal(pin, label.checksum);
    hierarchy_.pool.arena().Publish(pin);
    hierarchy_.counters[kPoolLevel].written_bytes += promotion->chunk.size_bytes;
  }
  Finish(promotion, true);
}

// With other pages, because a read that was given up may yet land in these.
void Promoter::TryFrom(const PromotionPtr& promotion, Level level) {
  promotion->resident = nullptr;
  MutexLock lock(mutex_);
  EndRead(*promotion);
  Enqueue(promotion, level);
  Pump();
}

void Promoter::Finish(const PromotionPtr& promotion, bool arrived) {
  std::shared_ptr<const Resident> resident = std::move(promotion->resident);
  if (!arrived) resident = nullptr;
  if (!arrived && promotion->failure == Miss::kDamaged) {
    hierarchy_.access_tracker.NoteDamaged(promotion->chunk);
  }
  if (!arrived && promotion->failure == Miss::kEvicted) {
    promotion->failure =
        hierarchy_.removal_reasons.Of(promotion->chunk.id).value_or(Miss::kEvicted);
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
      // The last one takes it over, so that no pin of a load outlasts its answer.
      waiter->Arrived(waiters[i].tag,
                      i + 1 == waiters.size() ? std::exchange(resident, nullptr) : resident,
                      promotion->failure);
    }
  }
}

}  // namespace kvloft
