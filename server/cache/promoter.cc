#include "server/cache/promoter.h"

#include <algorithm>
#include <utility>

namespace kvloft {
namespace {

// Both allow one chunk of any size.
constexpr uint64_t kOverflowBytes = 16 * kMiB;
constexpr uint64_t kReadAheadBytesInFlight = 32 * kMiB;

constexpr size_t kReadAheadChunksInFlight = 64;
constexpr size_t kMaxQueuedReadAheads = 256;

}  // namespace

struct Promoter::Promotion {
  struct Waiting {
    std::weak_ptr<Waiter> waiter;
    size_t tag;
  };

  bool Abandoned() const {
    return std::ranges::all_of(waiters, [](const Waiting& w) { return w.waiter.expired(); });
  }

  Ticket ticket;
  ChunkInfo chunk;
  std::vector<Waiting> waiters;  // Under the promoter's lock.
  // The rest belongs to the one step that is running.
  Miss failure = Miss::kEvicted;
  std::shared_ptr<Resident> resident;
};

void Promoter::Fetch(const ChunkInfo& chunk, std::weak_ptr<Waiter> waiter, size_t tag) {
  MutexLock lock(mutex_);
  if (const auto found = promotions_.find(chunk.id); found != promotions_.end()) {
    found->second->waiters.push_back({std::move(waiter), tag});
    return;
  }
  const PromotionPtr promotion = NewPromotion(chunk);
  promotion->waiters.push_back({std::move(waiter), tag});
  if (StartFromPool(promotion)) return;
  waiting_for_room_.push_back(promotion);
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

void Promoter::Pump() {
  for (; !waiting_for_room_.empty(); waiting_for_room_.pop_front()) {
    const PromotionPtr& promotion = waiting_for_room_.front();
    if (promotion->Abandoned()) {
      promotions_.erase(promotion->chunk.id);
    } else if (!StartFromPool(promotion) && !StartFromTier(promotion)) {
      // Whatever is lent comes back, and pumps again.
      if (lent_pool_bytes_ > 0 || lent_overflow_bytes_ >= kOverflowBytes) return;
      StartInOverflow(promotion);
    }
  }
  PumpReadAhead();
}

void Promoter::PumpReadAhead() {
  while (!read_ahead_.empty() && lent_pool_bytes_ < kReadAheadBytesInFlight &&
         promotions_.size() < kReadAheadChunksInFlight) {
    auto& [list, next] = read_ahead_.front();
    if (list->cancelled || next == list->chunks.size()) {
      read_ahead_.pop_front();
      continue;
    }
    const ChunkInfo& chunk = list->chunks[next];
    if (!promotions_.contains(chunk.id) && !hierarchy_.pool.arena().Contains(chunk.id) &&
        !StartFromTier(NewPromotion(chunk))) {
      promotions_.erase(chunk.id);
      if (lent_pool_bytes_ > 0) return;
      list->cancelled = true;
    }
    ++next;
  }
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
bool Promoter::StartFromTier(const PromotionPtr& promotion) {
  const Level level = hierarchy_.FindBelowPool(promotion->chunk.id);
  if (level == hierarchy_.end_level()) {
    ReadFrom(promotion, level);
    return true;
  }
  Pin pin = hierarchy_.pool.arena().Allocate(promotion->chunk, Standing::kOnProbation);
  if (!pin) return false;
  promotion->resident = Lend({.pages = hierarchy_.pool.Pages(pin), .pin = std::move(pin)},
                             promotion->chunk.size_bytes, lent_pool_bytes_);
  if (hierarchy_.pool.IsBacked(promotion->resident->pin)) {
    ReadFrom(promotion, level);
    return true;
  }
  hierarchy_.workers.Post([this, promotion, level] {
    if (hierarchy_.pool.Back(promotion->resident->pin).ok()) return ReadFrom(promotion, level);
    promotion->resident->pin = {};
    ReadIntoOverflow(promotion);
  });
  return true;
}

void Promoter::StartInOverflow(const PromotionPtr& promotion) {
  promotion->resident = Lend({}, promotion->chunk.size_bytes, lent_overflow_bytes_);
  hierarchy_.workers.Post([this, promotion] { ReadIntoOverflow(promotion); });
}

void Promoter::ReadIntoOverflow(const PromotionPtr& promotion) {
  absl::StatusOr<Mapping> memory =
      Mapping::Anonymous(PagesFor(promotion->chunk.size_bytes) * kPageBytes);
  if (!memory.ok()) {
    promotion->failure = Miss::kIoError;
    return Finish(promotion, false);
  }
  promotion->resident->pages = {memory->bytes()};
  promotion->resident->overflow = *std::move(memory);
  ReadFrom(promotion, hierarchy_.FindBelowPool(promotion->chunk.id));
}

// The result must never be dropped under the promoter's lock.
std::shared_ptr<Resident> Promoter::Lend(Resident resident, uint64_t size_bytes,
                                         uint64_t& lent_bytes) {
  lent_bytes += size_bytes;
  return {new Resident(std::move(resident)), [this, size_bytes, &lent_bytes](Resident* returned) {
            delete returned;
            MutexLock lock(mutex_);
            lent_bytes -= size_bytes;
            Pump();
          }};
}

void Promoter::VerifyInPool(const PromotionPtr& promotion, Pin pin) {
  std::vector<Bytes> pages = hierarchy_.pool.Pages(pin);
  if (pin.trusted() ||
      (pin.chunk().size_bytes == promotion->chunk.size_bytes && hierarchy_.pool.Back(pin).ok() &&
       Checksum(pin.chunk(), pages) == pin.placement().checksum)) {
    pin.Trust();
    promotion->resident = std::make_shared<Resident>(Resident{std::move(pages), std::move(pin)});
    return Finish(promotion, true);
  }
  ++hierarchy_.counters[kPoolLevel].checksum_failures;
  promotion->failure = Miss::kDamaged;
  hierarchy_.pool.arena().Erase(pin);
  pin = {};
  MutexLock lock(mutex_);
  waiting_for_room_.push_front(promotion);
  Pump();
}

void Promoter::ReadFrom(const PromotionPtr& promotion, Level level) {
  if (level == hierarchy_.end_level()) {
    return hierarchy_.workers.Post([this, promotion] { Finish(promotion, false); });
  }
  hierarchy_.tier(level).Read(
      promotion->chunk.id, promotion->resident->pages,
      [this, promotion, level, began = hierarchy_.clock.Now()](absl::StatusOr<Label> label) {
        hierarchy_.counters[level].read_latency.Record(hierarchy_.clock.Now() - began);
        hierarchy_.workers.Post([this, promotion, level, label = std::move(label)] {
          VerifyRead(promotion, level, label);
        });
      });
}

void Promoter::VerifyRead(const PromotionPtr& promotion, Level level,
                          const absl::StatusOr<Label>& label) {
  const ChunkInfo& chunk = promotion->chunk;
  TierCounters& counters = hierarchy_.counters[level];
  if (label.ok()) counters.read_bytes += chunk.size_bytes;
  if (label.ok() && label->checksum == Checksum(chunk, promotion->resident->pages)) {
    if (const Pin& pin = promotion->resident->pin) {
      hierarchy_.pool.Seal(pin, label->checksum);
      hierarchy_.pool.arena().Publish(pin);
      hierarchy_.counters[kPoolLevel].written_bytes += chunk.size_bytes;
    }
    return Finish(promotion, true);
  }
  if (!absl::IsNotFound(label.status())) {
    const bool damaged = label.ok() || absl::IsDataLoss(label.status());
    ++(damaged ? counters.checksum_failures : counters.io_errors);
    promotion->failure = damaged ? Miss::kDamaged : Miss::kIoError;
    // Otherwise it would go on being found, and no store would replace it.
    hierarchy_.tier(level).Discard(chunk.id);
  }
  ReadFrom(promotion, hierarchy_.FindBelowPool(chunk.id, level + 1));
}

void Promoter::Finish(const PromotionPtr& promotion, bool arrived) {
  std::shared_ptr<const Resident> resident = std::move(promotion->resident);
  if (!arrived) resident = nullptr;
  std::vector<Promotion::Waiting> waiters;
  {
    MutexLock lock(mutex_);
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
