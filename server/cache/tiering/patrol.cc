#include "server/cache/tiering/patrol.h"

#include <utility>

#include "common/log.h"

namespace kvloft {
namespace {

// So few pages stay in the CPU's cache between their read and their checksum.
constexpr uint64_t kPagesPerPatrolRead = 16;
// Finding a chunk, or listing a few, takes about as long as reading so many bytes.
constexpr uint64_t kFindCostBytes = 8 * kKiB;
constexpr uint64_t kListCostBytes = 128 * kKiB;

}  // namespace

Patrol::Patrol(Pool& pool, ReadVerifier& verifier, Promoter& promoter, Runtime& runtime)
    : pool_(pool),
      verifier_(verifier),
      promoter_(promoter),
      runtime_(runtime),
      next_step_(runtime.clock.Now() + kStepInterval),
      next_round_(runtime.clock.Now() + kRoundInterval),
      buffer_(kPagesPerPatrolRead * kPageBytes) {}

void Patrol::Tick() {
  const absl::Time now = runtime_.clock.Now();
  MutexLock lock(mutex_);
  if (stepping_ || now < next_step_) return;
  stepping_ = true;
  next_step_ = now + kStepInterval;
  runtime_.workers.Post([this, inflight = runtime_.inflight.Begin()] {
    Step();
    MutexLock ending(mutex_);
    stepping_ = false;
  });
}

void Patrol::Step() {
  if (const absl::Time now = runtime_.clock.Now();
      !cursor_ && listed_.empty() && now >= next_round_) {
    cursor_ = 0;
    next_round_ = now + kRoundInterval;
  }
  for (budget_bytes_ = kStepBytes; budget_bytes_ > 0;) {
    if (check_ != nullptr) {
      ContinueCheck();
    } else if (!BeginCheck()) {
      break;
    }
  }
  ReplaceDropped();
}

std::optional<ChunkId> Patrol::NextInRound() {
  for (; listed_.empty() && cursor_ && budget_bytes_ > 0; Spend(kListCostBytes)) {
    cursor_ = pool_.arena().List(*cursor_, listed_);
  }
  if (listed_.empty()) return std::nullopt;
  const ChunkId id = listed_.back();
  listed_.pop_back();
  return id;
}

// False if no chunk is waiting. One that has left the pool, or has no checksum yet, gets no check.
bool Patrol::BeginCheck() {
  rounds_turn_ = !rounds_turn_;
  std::optional<ChunkId> id = rounds_turn_ ? NextInRound() : std::nullopt;
  if (!id) id = verifier_.patrol_queue().TakeUnchecked();
  if (!id) id = NextInRound();
  if (!id) return false;
  Spend(kFindCostBytes);
  if (std::optional<Placement> placement = pool_.arena().Peek(*id)) {
    check_ = std::make_unique<Check>();
    check_->placement = *std::move(placement);
    check_->checksum.Expect(check_->placement.chunk);
  }
  return true;
}

void Patrol::ContinueCheck() {
  const Placement& placement = check_->placement;
  const Extent& extent = placement.extents[check_->extent];
  const uint64_t pages = std::min(kPagesPerPatrolRead, extent.pages - check_->read_pages);
  const Bytes bytes(buffer_.data(), pages * kPageBytes);
  Spend(bytes.size());
  const bool readable = pool_.Read(extent.first_page + check_->read_pages, bytes).ok();
  if (readable) {
    check_->checksum.Add(bytes);
    check_->read_pages += pages;
    if (check_->read_pages < extent.pages) return;
    check_->read_pages = 0;
    if (++check_->extent < placement.extents.size()) return;
  }
  if (check_->checksum.Of(0) != placement.checksum) {
    // The same sequence number proves that the chunk has had these pages all along.
    const Pin pin = pool_.arena().Find(placement.chunk.id);
    if (pin && pin.placement().sequence == placement.sequence) verifier_.DropFromPool(pin);
  }
  check_ = nullptr;
}

void Patrol::ReplaceDropped() {
  PatrolQueue::Dropped dropped = verifier_.patrol_queue().TakeDropped();
  if (dropped.count == 0) return;
  LogError("memory: dropped ", dropped.count, dropped.count == 1 ? " chunk" : " chunks",
           " with a wrong checksum, to be replaced from a tier or stored again; if more follow, ",
           "check the machine's memory and what else writes to the pool's file");
  promoter_.Prefetch(std::move(dropped.chunks));
}

}  // namespace kvloft
