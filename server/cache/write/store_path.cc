#include "server/cache/write/store_path.h"

#include <algorithm>

#include "common/memory_budget.h"
#include "common/status.h"
#include "server/cache/write/copy_watcher.h"

namespace kvloft {
namespace {

constexpr uint32_t kMaxSlices = 1024;
constexpr size_t kMaxStoreIdBytes = 64;
constexpr size_t kMaxWaitingStores = 4096;
constexpr uint64_t kMaxChainChunks = uint64_t{1} << 24;
constexpr absl::Duration kSliceTimeout = absl::Seconds(30);

}  // namespace

// Copies one rank's share of a store, a few batches at a time so that loads can pass between them.
// One that comes in parts copies what each has blocks for, answers it, and waits for the next.
class StorePath::Slice : public std::enable_shared_from_this<Slice> {
 public:
  Slice(StorePath& stores, Joined joined, std::unique_ptr<EngineBlocks> blocks, bool in_parts,
        TransferDone done)
      : inflight_(stores.cache_.runtime.inflight.Begin()),
        stores_(stores),
        cache_(stores.cache_),
        began_(cache_.runtime.clock.Now()),
        key_(in_parts ? std::optional(KeyOf(*blocks)) : std::nullopt),
        store_(std::move(joined.store)),
        reservation_(std::move(joined.reservation)),
        slots_(reservation_ != nullptr ? reservation_->slots() : Slots()),
        blocks_(std::move(blocks)),
        done_(std::move(done)),
        end_(in_parts ? 0 : slots_.size()) {
    ++stores_.slices_;
  }

  static SliceKey KeyOf(const EngineBlocks& blocks) {
    return {blocks.attachment()->number(), blocks.generation()};
  }

  // Whether Run only queues copies, so that a GPU need not wait behind the workers' other tasks.
  bool StartsAtOnce() const {
    return blocks_->memory().copies_by_dma() && !slots_.empty() &&
           std::ranges::all_of(slots_, [this](const auto& slot) {
             return cache_.tiers.pool().IsAllocated(slot.pin);
           });
  }

  // On a worker thread, unless it StartsAtOnce.
  void Run() {
    const bool backed = std::ranges::all_of(slots_, [this](const auto& slot) {
      return cache_.tiers.pool().EnsureAllocated(slot.pin).ok();
    });
    // A store in parts may wait long for its client, and a tier's writes must not wait with it.
    if (backed && reservation_ != nullptr && !key_ && ChecksumsOnTheWay() && blocks_->Wanted()) {
      reservation_->StartWriteThrough(stores_.cascades_, stores_.undrained_);
    }
    Step(0, backed ? std::nullopt : std::optional(StoreDrop::kNoMemory));
  }

  // A part that does not fit is an error, and aborts the slice.
  absl::Status Continue(std::unique_ptr<EngineBlocks> part, TransferDone& done) {
    absl::Status status;
    {
      MutexLock lock(mutex_);
      if (!part_deadline_) {
        if (finished_ || failure_) return absl::NotFoundError("the store has ended");
        return InvalidArgument("the store is being copied; send a part once the last is answered");
      }
      part_deadline_.reset();
      status = Admit(std::move(part));
      if (status.ok()) done_ = std::move(done);
    }
    Step(0, status.ok() ? std::nullopt : std::optional(StoreDrop::kIncomplete));
    return status;
  }

  // Acts only between parts, because Step makes these checks while a copy is under way.
  void CancelIfExpired(absl::Time now, bool all) {
    {
      MutexLock lock(mutex_);
      if (!part_deadline_) return;
      failure_ = reservation_->BlocksPurge();
      if (all || now >= *part_deadline_) failure_ = StoreDrop::kIncomplete;
      if (!blocks_->Wanted()) failure_ = StoreDrop::kCancelled;
      if (!failure_) return;
      part_deadline_.reset();
    }
    Step(0, std::nullopt);
  }

 private:
  using Slots = absl::Span<Reservation::Slot>;

  // A CPU that copies a store of one slice sees every byte of its chunks in order.
  bool ChecksumsOnTheWay() const {
    return store_->slices() == 1 && !blocks_->memory().copies_by_dma();
  }

  absl::Status Admit(std::unique_ptr<EngineBlocks> part) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    // Its layouts are the ones that were checked against the other slices'.
    if (&part->registration() != &blocks_->registration()) {
      return InvalidArgument("a part must name the memory that its opening named");
    }
    const Chain& chain = reservation_->chain();
    for (; end_ < slots_.size() && chain.At(slots_[end_].index).position < part->end(); ++end_) {
      const size_t index = slots_[end_].index;
      if (!part->Has(chain.At(index).position, chain.GroupAt(index))) {
        return InvalidArgument("the part has no blocks for chunk ", chain.At(index).position,
                               " of group ", chain.GroupAt(index),
                               "; send the wanted chunks in order");
      }
    }
    blocks_ = std::move(part);
    return absl::OkStatus();
  }

  // Starts the next batches. With none left in flight, it finishes the slice or answers this part.
  void Step(int ended_batches, std::optional<StoreDrop> failure) {
    bool finished = false;
    TransferDone answer;
    TransferResult result{.awaits_part = true};
    {
      MutexLock lock(mutex_);
      batches_ -= ended_batches;
      if (!failure_) failure_ = failure;
      // The check after the last batch is the one that counts: it proves that the client had not
      // taken its blocks back while any of them was being read.
      if (!failure_ && !blocks_->Wanted()) failure_ = StoreDrop::kCancelled;
      if (!failure_ && !slots_.empty() && NewlyPurged()) failure_ = StoreDrop::kPurged;
      while (!failure_ && next_ < end_ && batches_ < blocks_->memory().batches_in_flight()) {
        StartBatch();
      }
      if (batches_ > 0) return;
      failure = failure_;
      finished = finished_ = failure || next_ == slots_.size();
      if (!finished_) {
        part_deadline_ = cache_.runtime.clock.Now() + kSliceTimeout;
        answer = std::exchange(done_, nullptr);
        if (next_ == 0) result.wanted = WantedChunks();
      }
    }
    if (finished) return Finish(failure);
    answer(std::move(result));
  }

  // All GPUs share Retention's lock, so a batch takes it only if a ledger has changed.
  bool NewlyPurged() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const uint64_t changes = cache_.retention.ledger_changes();
    return std::exchange(ledger_changes_, changes) != changes && reservation_->purged();
  }

  std::vector<uint32_t> WantedChunks() const {
    std::vector<uint32_t> wanted(slots_.size());
    std::ranges::transform(slots_, wanted.begin(), &Reservation::Slot::index);
    return wanted;
  }

  void StartBatch() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    Batch batch;
    const size_t first = next_;
    for (; next_ < end_ && !blocks_->Full(batch); ++next_) {
      const Reservation::Slot& slot = slots_[next_];
      blocks_->Plan(Direction::kFromEngine, slot.pin.chunk(),
                    reservation_->chain().GroupAt(slot.index), cache_.tiers.pool().Pages(slot.pin),
                    batch);
    }
    ++batches_;
    const Slots slots = slots_.subspan(first, next_ - first);
    auto watcher = ChecksumsOnTheWay()
                       ? std::make_unique<CopyWatcher>(slots, blocks_->batch_bytes() / 2)
                       : nullptr;
    CopyWatcher* const running = watcher.get();
    EngineMemory::Done done = [self = shared_from_this(), watcher = std::move(watcher),
                               began = cache_.runtime.clock.Now()](const absl::Status& status) {
      self->Copied(watcher.get(), began, status);
    };
    if (running == nullptr) {
      return blocks_->memory().Copy(Direction::kFromEngine, std::move(batch.ranges),
                                    std::move(done));
    }
    blocks_->memory().CopyAndShow(
        Direction::kFromEngine, std::move(batch.ranges),
        [running](ConstBytes bytes) { running->Add(bytes); }, std::move(done));
  }

  void Copied(const CopyWatcher* watcher, absl::Time began, const absl::Status& status) {
    if (!status.ok()) {
      blocks_->RecordError(status);
      return Step(1, StoreDrop::kCopyFailed);
    }
    cache_.tiers.counters(kPoolLevel).write_latency.Record(cache_.runtime.clock.Now() - began);
    // A tier may commit a completed chunk at once, so the fence is checked for this batch alone.
    if (watcher != nullptr && !blocks_->Wanted()) return Step(1, StoreDrop::kCancelled);
    if (watcher != nullptr) watcher->Finish();
    Step(1, std::nullopt);
  }

  void Finish(std::optional<StoreDrop> failure) {
    blocks_ = nullptr;
    reservation_ = nullptr;
    // This comes before EndSlice, so that a drain that follows the last answer waits for the store.
    InflightGuard undrained = stores_.undrained_.Begin();
    std::shared_ptr<Reservation> whole;
    TransferResult result = store_->EndSlice(failure, whole);
    if (whole != nullptr) whole->Publish(stores_.cascades_, undrained);
    whole = nullptr;
    undrained = nullptr;
    stores_.latency_.Record(cache_.runtime.clock.Now() - began_);
    if (key_) {
      MutexLock lock(stores_.mutex_);
      stores_.in_parts_.erase(*key_);
    }
    --stores_.slices_;
    if (done_ != nullptr) std::exchange(done_, nullptr)(std::move(result));
  }

  const InflightGuard inflight_;
  StorePath& stores_;
  const Reservation::Dependencies& cache_;
  const absl::Time began_;
  const std::optional<SliceKey> key_;
  const std::shared_ptr<Store> store_;
  // These change only between parts, and in Finish.
  std::shared_ptr<Reservation> reservation_;
  const Slots slots_;
  std::unique_ptr<EngineBlocks> blocks_;
  TransferDone done_;

  Mutex mutex_{LockRank::kTransfer};
  size_t next_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t end_ ABSL_GUARDED_BY(mutex_);  // The first slot that has no blocks yet.
  int batches_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t ledger_changes_ ABSL_GUARDED_BY(mutex_) = 0;
  std::optional<absl::Time> part_deadline_ ABSL_GUARDED_BY(mutex_);  // Set while it waits for one.
  bool finished_ ABSL_GUARDED_BY(mutex_) = false;
  std::optional<StoreDrop> failure_ ABSL_GUARDED_BY(mutex_);
};

StorePath::StorePath(TierStack& tiers, const Retention& retention, TimedPins& timed_pins,
                     SuspectChunks& suspects, Feedback& feedback, Runtime& runtime)
    : cache_{tiers, retention, timed_pins, suspects, feedback, runtime, dropped_chunks_},
      waiting_limiter_(kMaxWaitingStores, "stores that wait for slices",
                       "check that every rank sends its own"),
      chunks_(MemoryBudget::OfProcess().ScaledBound(kMaxChainChunks),
              "chunks in the chains of all unfinished stores", "wait for some") {
  for (Level level = 1; level < tiers.end_level(); ++level) {
    cascades_.push_back(std::make_unique<Cascade>(tiers, level, feedback.admission(level),
                                                  feedback.accesses, timed_pins, runtime.clock));
  }
}

absl::Status StorePath::Start(std::unique_ptr<EngineBlocks> blocks, const StoreParams& params,
                              TransferDone& done) {
  if (params.stage == StoreStage::kPart) return Continue(std::move(blocks), done);
  const std::vector<Key>& keys = params.keys;
  const uint32_t slices = params.slices;
  const std::string& store_id = params.store_id;
  KVLOFT_RETURN_IF_ERROR(CheckKeys(keys, blocks->start()));
  if (blocks->end() > keys.size()) {
    return InvalidArgument("the store is for chunks ", blocks->start(), " to ", blocks->end(),
                           " but there are only ", keys.size(), " keys; send the whole chain");
  }
  if (slices > kMaxSlices) return InvalidArgument("a store has at most ", kMaxSlices, " slices");
  if (slices > 1 && (store_id.empty() || store_id.size() > kMaxStoreIdBytes)) {
    return InvalidArgument("a store of several slices needs a store_id of 1 to ", kMaxStoreIdBytes,
                           " bytes");
  }
  KVLOFT_ASSIGN_OR_RETURN(Joined joined, Join(params, *blocks, std::max(slices, 1U), store_id));
  if (joined.reservation) cache_.timed_pins.Add(joined.reservation->chain(), *blocks, params.keep);
  if (params.stage == StoreStage::kWhole) {
    auto slice = std::make_shared<Slice>(*this, std::move(joined), std::move(blocks), false,
                                         std::move(done));
    if (slice->StartsAtOnce()) {
      slice->Run();
    } else {
      cache_.runtime.workers.Post([slice = std::move(slice)] { slice->Run(); });
    }
    return absl::OkStatus();
  }
  MutexLock lock(mutex_);
  const auto [entry, is_new] = in_parts_.try_emplace(Slice::KeyOf(*blocks));
  if (!is_new) {
    joined.store->Abort(StoreDrop::kIncomplete);
    return InvalidArgument("another store has this fence; give each a generation of its own");
  }
  entry->second =
      std::make_shared<Slice>(*this, std::move(joined), std::move(blocks), true, std::move(done));
  cache_.runtime.workers.Post([slice = entry->second] { slice->Run(); });
  return absl::OkStatus();
}

absl::Status StorePath::Continue(std::unique_ptr<EngineBlocks> part, TransferDone& done) {
  std::shared_ptr<Slice> slice;
  {
    MutexLock lock(mutex_);
    const auto found = in_parts_.find(Slice::KeyOf(*part));
    if (found != in_parts_.end()) slice = found->second;
  }
  absl::Status status =
      slice != nullptr ? slice->Continue(std::move(part), done) : absl::NotFoundError("");
  if (!absl::IsNotFound(status)) return status;
  // It was aborted between its parts, and a dropped store is no error.
  std::exchange(done, nullptr)(TransferResult{.reason = NameOf(StoreDrop::kIncomplete)});
  return absl::OkStatus();
}

absl::StatusOr<StorePath::Joined> StorePath::Join(const StoreParams& params,
                                                  const EngineBlocks& blocks, uint32_t slices,
                                                  const std::string& store_id) {
  const std::shared_ptr<const Namespace>& space = blocks.registration().space;
  const std::string& tenant = space->spec().tenant;
  KVLOFT_ASSIGN_OR_RETURN(auto chunks, chunks_.Take(tenant, params.keys.size() * space->groups()));
  Origin stamp = cache_.retention.NewOrigin(space->tenant_tag(), space->name_tag());
  stamp.generation = params.generation.value_or(stamp.generation);
  KVLOFT_ASSIGN_OR_RETURN(const auto chain, NewChain(space, params.keys, stamp));
  KVLOFT_ASSIGN_OR_RETURN(Reservation::Terms terms, TermsOf(params, blocks, stamp));
  Joined joined{
      .store = WithPermits(std::make_shared<Store>(cache_, chain, blocks, slices, std::move(terms)),
                           std::move(chunks))};
  if (slices > 1) {
    KVLOFT_ASSIGN_OR_RETURN(joined.store, Meet(*space, store_id, std::move(joined.store)));
  }
  KVLOFT_ASSIGN_OR_RETURN(joined.reservation, joined.store->Join(*chain, blocks, slices));
  return joined;
}

absl::StatusOr<Reservation::Terms> StorePath::TermsOf(const StoreParams& params,
                                                      const EngineBlocks& blocks,
                                                      const Origin& stamp) const {
  const EngineCaches& engine_caches = cache_.feedback.engine_caches;
  Reservation::Terms terms{.kept = params.keep > absl::ZeroDuration()};
  if (params.origins.empty()) {
    terms.engine = engine_caches.Find(*blocks.registration().space, params.engine_cache);
    return terms;
  }
  if (const uint64_t chunks = blocks.end() - blocks.start(); params.origins.size() != chunks) {
    return InvalidArgument("the offer has ", params.origins.size(), " origins for ", chunks,
                           " chunks; give one for each chunk from start on");
  }
  terms.origins.reserve(params.origins.size());
  for (const std::string& bytes : params.origins) {
    KVLOFT_ASSIGN_OR_RETURN(const Origin origin, engine_caches.ReadOrigin(bytes, stamp));
    terms.origins.push_back(origin);
  }
  return terms;
}

absl::StatusOr<std::shared_ptr<Store>> StorePath::Meet(const Namespace& space,
                                                       const std::string& store_id,
                                                       std::shared_ptr<Store> own) {
  const std::pair key(space.id(), store_id);
  MutexLock lock(mutex_);
  const auto found = waiting_.find(key);
  if (found != waiting_.end()) {
    std::shared_ptr<Store> store = found->second.store;
    if (--found->second.absent_slices == 0) waiting_.erase(found);
    return store;
  }
  KVLOFT_ASSIGN_OR_RETURN(FairLimiter::Permit permit, waiting_limiter_.Take(space.spec().tenant));
  waiting_[key] = {own, own->slices() - 1, cache_.runtime.clock.Now() + kSliceTimeout,
                   std::move(permit)};
  return own;
}

// Returns a copy, so that callers need not hold our lock while they wait for a store's allocations.
std::vector<std::shared_ptr<Store>> StorePath::WaitingStores() const {
  std::vector<std::shared_ptr<Store>> all;
  MutexLock lock(mutex_);
  all.reserve(waiting_.size());
  for (const auto& [key, waiting] : waiting_) all.push_back(waiting.store);
  return all;
}

void StorePath::CancelExpired(bool all) {
  const absl::Time now = cache_.runtime.clock.Now();
  std::vector<std::shared_ptr<Slice>> slices;
  std::vector<std::shared_ptr<Store>> overdue;
  {
    MutexLock lock(mutex_);
    for (const auto& [key, slice] : in_parts_) slices.push_back(slice);
    absl::erase_if(waiting_, [&](const auto& entry) {
      const bool ends = all || now >= entry.second.deadline;
      if (ends) overdue.push_back(entry.second.store);
      return ends;
    });
  }
  for (const auto& slice : slices) slice->CancelIfExpired(now, all);
  for (const auto& store : overdue) store->Abort(StoreDrop::kIncomplete);
  for (const auto& store : WaitingStores()) {
    if (store->Orphaned()) store->Abort(StoreDrop::kIncomplete);
    store->AbortIfItBlocksPurge();
  }
}

size_t StorePath::size() const {
  return slices_ + std::ranges::count_if(WaitingStores(), &Store::has_reservation);
}

}  // namespace kvloft
