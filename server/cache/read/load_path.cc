#include "server/cache/read/load_path.h"

#include <algorithm>
#include <deque>

#include "common/status.h"
#include "server/cache/read/load_pins.h"
#include "server/core/running_checksums.h"

namespace kvloft {
namespace {

absl::Span<const FoundChunk> ChunksBetween(const Lease& lease, uint32_t start, uint32_t end) {
  const absl::Span<const FoundChunk> chunks = lease.chunks();
  const auto first_at = [&](uint32_t position) {
    return std::ranges::lower_bound(chunks, lease.chain().Index(position, 0), {},
                                    &FoundChunk::index);
  };
  return absl::MakeConstSpan(first_at(start), first_at(end));
}

// The lease's chunks that the blocks are for.
absl::StatusOr<absl::Span<const FoundChunk>> ChunksToLoad(const Lease& lease,
                                                          const EngineBlocks& blocks,
                                                          OtherParts others) {
  const Chain& chain = lease.chain();
  if (chain.space().id() != blocks.registration().space->id()) {
    return InvalidArgument("the lease and the memory belong to different namespaces");
  }
  const int64_t start = int64_t{blocks.start()} - others.chunks_before;
  const uint64_t end = blocks.end() + others.chunks_after;
  const bool whole = start == lease.start() && end == lease.end();
  const bool within = start >= lease.start() && end <= lease.end();
  if (!whole && !(within && chain.space().plain())) {
    return InvalidArgument("the load is for chunks ", start, " to ", end, " but the hit is ",
                           lease.start(), " to ", lease.end(),
                           within ? "; with several groups or a window, load it whole"
                                  : "; give blocks for the chunks of the hit only");
  }
  const absl::Span<const FoundChunk> chunks = ChunksBetween(lease, blocks.start(), blocks.end());
  for (const FoundChunk& found : chunks) {
    const uint32_t position = chain.At(found.index).position;
    const uint32_t group = chain.GroupAt(found.index);
    // A window is only a bound on what the engine needs.
    if (chain.space().spec().groups[group].window_chunks == 0 && !blocks.HasAny(position, group)) {
      return InvalidArgument("group ", group, " needs chunk ", position,
                             " but has only negative block ids for it");
    }
  }
  return chunks;
}

}  // namespace

class LoadPath::Load final : public Promoter::Waiter, public std::enable_shared_from_this<Load> {
 public:
  Load(LoadPath& loads, std::unique_ptr<EngineBlocks> blocks, OtherParts others, LeaseId lease_id,
       std::shared_ptr<Lease> lease, absl::Span<const FoundChunk> chunks, Timeouts timeouts,
       TransferDone done)
      : inflight_(loads.runtime_.inflight.Begin()),
        loads_(loads),
        pool_(loads.tiers_.pool()),
        clock_(loads.runtime_.clock),
        others_(others),
        lease_id_(lease_id),
        stamp_(lease->chain().stamp()),
        began_(clock_.Now()),
        timeouts_(timeouts),
        blocks_(std::move(blocks)),
        lease_(std::move(lease)),
        chunks_(chunks),
        done_(std::move(done)),
        pins_(pool_.arena(), loads.retention_, clock_, *lease_, chunks, absl::HashOf(lease_id) | 1),
        copied_(chunks.size()),
        end_(chunks.size()),
        last_progress_(began_) {}

  LeaseId lease_id() const { return lease_id_; }

  // Starts the load, and at each tick ends it if it is cancelled, purged or overdue.
  void Check(bool abort) {
    // These two take locks that all loads share. They come before this load's own lock, so that
    // waiting for them does not hold up its next batch.
    const bool purged = loads_.retention_.Purged(stamp_);
    const absl::Time expiry = pins_.FindExpiry();
    Step([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      pins_.SetExpiry(expiry);
      if (abort || !blocks_->Wanted()) Fail(leading_, Miss::kCancelled);
      if (purged) Fail(leading_, Miss::kPurged);
      if (clock_.Now() >= Deadline()) Fail(leading_, Miss::kDeadline);
    });
  }

  // The promoter's callback. This thread has just checksummed the chunk and has it in its CPU
  // cache, so it begins the copy itself and wakes no other thread.
  void Arrived(size_t tag, std::shared_ptr<const LoadedChunk> chunk, Miss failure) override {
    EngineMemory::Step copy;
    Step([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      --fetching_chunks_;
      fetching_bytes_ -= ChunkAt(tag).size_bytes;
      if (chunk == nullptr) return Fail(tag, WhyAbsent(tag, failure));
      pins_.RecordLoad(chunk->pin);
      AddReady(tag, std::move(chunk));
      Gather();
      StartBatch(&copy);
    });
    if (copy != nullptr) copy();
  }

 private:
  struct Ready {
    size_t at;  // In chunks_.
    std::shared_ptr<const LoadedChunk> loaded;
    bool damaged = false;    // The pool's bytes are wrong.
    bool miscopied = false;  // The pool's bytes are right, and the engine's are not.
  };

  // Applies an event, starts what can start, and answers if nothing is left to wait for.
  template <typename Event>
  void Step(Event event) {
    {
      MutexLock lock(mutex_);
      if (finished_) return;
      event();
      do {
        Gather();
      } while (StartBatch());
      if (batches_ > 0 || leading_ < end_) return;
      finished_ = true;
      ready_.clear();
      pins_.Clear();
    }
    Finish();
  }

  ChunkInfo ChunkAt(size_t at) const { return lease_->chain().At(chunks_[at].index); }

  // Whether the client follows the load on the fence page, and keeps what it sees arrive.
  bool followed() const { return timeouts_.progress.has_value(); }

  absl::Time Deadline() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return std::min(began_ + timeouts_.whole,
                    last_progress_ + timeouts_.progress.value_or(absl::InfiniteDuration()));
  }

  // How many complete positions lie before `chunks_[at]`, with those of the load's earlier parts.
  // It is 0 if every group has a window, since an engine then cannot resume from a prefix of the
  // hit.
  uint32_t PositionsBefore(size_t at) const {
    if (std::ranges::count(lease_->chain().space().spec().groups, 0U, &GroupSpec::window_chunks) ==
        0) {
      return 0;
    }
    const uint64_t end = at < chunks_.size() ? ChunkAt(at).position : blocks_->end();
    return static_cast<uint32_t>(others_.chunks_before + end - blocks_->start());
  }

  Miss WhyAbsent(size_t at, Miss failure) const {
    if (lease_->purged()) return Miss::kPurged;
    // A chunk that cannot have been evicted is absent because an earlier read found it damaged.
    const bool discarded = failure == Miss::kEvicted && lease_->IsPinned(ChunkAt(at).position);
    return discarded ? Miss::kDamaged : failure;
  }

  // Nothing from `at` on can be delivered.
  void Fail(size_t at, Miss reason) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (at >= end_) return;
    end_ = followed() || lease_->chain().space().plain() ? at : 0;
    failure_ = reason;
  }

  void AddReady(size_t at, std::shared_ptr<const LoadedChunk> loaded)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    ready_bytes_ += ChunkAt(at).size_bytes;
    ready_.push_back({at, std::move(loaded)});
  }

  // Moves the next chunks to `ready_`, or fetches them, until the window is full.
  void Gather() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    for (; next_ < end_; ++next_) {
      const auto [window_bytes, window_chunks] = loads_.promoter_.WindowOf(chunks_[next_].level);
      // Reads must not pause while a burst of arrivals waits to be copied.
      const bool reads = chunks_[next_].level != kPoolLevel;
      const uint64_t ready_limit_bytes = std::max(blocks_->batch_bytes(), reads ? window_bytes : 0);
      if (ready_bytes_ >= ready_limit_bytes || fetching_chunks_ >= window_chunks ||
          (fetching_chunks_ > 1 && fetching_bytes_ >= window_bytes)) {
        return;
      }
      const ChunkInfo chunk = ChunkAt(next_);
      promotes_ = promotes_ || reads;
      Pin pin = pins_.Take(next_, chunk.id);
      if (pin && pin.trusted()) {
        AddReady(next_,
                 std::make_shared<LoadedChunk>(LoadedChunk{pool_.Pages(pin), std::move(pin)}));
      } else {
        Fetch(next_);
      }
    }
  }

  void Fetch(size_t at) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const ChunkInfo chunk = ChunkAt(at);
    ++fetching_chunks_;
    fetching_bytes_ += chunk.size_bytes;
    loads_.promoter_.Fetch(chunk, shared_from_this(), at);
  }

  // Whether the CPU makes the copy, and this rank has all of a block's bytes and not a slice.
  bool CanVerify(size_t at) const {
    const uint32_t group = lease_->chain().GroupAt(chunks_[at].index);
    const Layout& layout = (*blocks_->registration().layouts)[group];
    return !blocks_->memory().copies_by_dma() && layout.share_bytes() == layout.part_bytes();
  }

  bool MustVerify(const Ready& ready) const {
    return !ready.loaded->just_verified && CanVerify(ready.at);
  }

  // Null unless there is something to verify, and every byte of the members passes by in order.
  std::unique_ptr<RunningChecksums> ChecksumsFor(const std::vector<Ready>& members,
                                                 const Batch& batch) const {
    if (std::ranges::none_of(members, [this](const Ready& ready) { return MustVerify(ready); }) ||
        batch.CopyBytes() != batch.chunk_bytes) {
      return nullptr;
    }
    auto checksums = std::make_unique<RunningChecksums>();
    for (const Ready& member : members) checksums->Expect(ChunkAt(member.at));
    return checksums;
  }

  // After the copy. A chunk that was copied only in part is read once more. One that is not sealed
  // has only just been stored, and has no checksum to compare with.
  void Verify(std::vector<Ready>& members, const RunningChecksums* checksums) const {
    for (size_t i = 0; i < members.size(); ++i) {
      const LoadedChunk& loaded = *members[i].loaded;
      if (!MustVerify(members[i]) || !loaded.pin.sealed()) continue;
      const uint64_t expected = loaded.pin.placement().checksum;
      const std::optional<uint64_t> copied = checksums != nullptr ? checksums->Of(i) : std::nullopt;
      if (copied == expected) continue;
      // Parts of the copy are checksummed in the engine's memory, which the engine may write to. So
      // only the pool's own bytes can show that the chunk is damaged.
      members[i].damaged = Checksum(loaded.pin.chunk(), loaded.pages) != expected;
      members[i].miscopied = copied.has_value() && !members[i].damaged;
      if (members[i].damaged) loads_.verifier_.DropFromPool(loaded.pin);
    }
  }

  // Starts the copy of one batch. False if there is nothing more to do for now. With `here`, the
  // copy may be returned there, for the caller to run once it has released the lock.
  bool StartBatch(EngineMemory::Step* here = nullptr) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (ready_.empty() || batches_ == blocks_->memory().batches_in_flight()) return false;
    Batch batch;
    std::vector<Ready> members;
    for (; !ready_.empty() && !blocks_->Full(batch); ready_.pop_front()) {
      Ready& ready = ready_.front();
      const ChunkInfo chunk = ChunkAt(ready.at);
      ready_bytes_ -= chunk.size_bytes;
      if (ready.at >= end_) continue;
      blocks_->Plan(Direction::kToEngine, chunk, lease_->chain().GroupAt(chunks_[ready.at].index),
                    ready.loaded->pages, batch);
      members.push_back(std::move(ready));
    }
    if (members.empty()) return true;
    if (!blocks_->Claim()) {
      Fail(leading_, Miss::kCancelled);
      return true;
    }
    ++batches_;
    std::unique_ptr<RunningChecksums> checksums = ChecksumsFor(members, batch);
    RunningChecksums* const running = checksums.get();
    EngineMemory::Done done = [self = shared_from_this(), members = std::move(members),
                               checksums = std::move(checksums), size_bytes = batch.CopyBytes(),
                               began = clock_.Now()](const absl::Status& status) mutable {
      self->Copied(members, checksums.get(), size_bytes, began, status);
    };
    if (running != nullptr) {
      blocks_->memory().CopyAndShow(
          Direction::kToEngine, std::move(batch.ranges),
          [running](ConstBytes bytes) { running->Add(bytes); }, std::move(done));
    } else if (here != nullptr) {
      // While more is being read, a quicker copy would gain nothing and slow the reads.
      const CopyThreads threads = fetching_chunks_ > 0 ? CopyThreads::kOne : CopyThreads::kAll;
      *here =
          blocks_->memory().CopyFromThisThread(std::move(batch.ranges), threads, std::move(done));
    } else {
      blocks_->memory().Copy(Direction::kToEngine, std::move(batch.ranges), std::move(done));
    }
    return true;
  }

  void Copied(std::vector<Ready>& members, const RunningChecksums* checksums, uint64_t size_bytes,
              absl::Time began, const absl::Status& status) {
    blocks_->Unclaim();
    if (status.ok()) Verify(members, checksums);
    for (Ready& member : members) member.loaded = nullptr;
    const absl::Time now = clock_.Now();
    if (status.ok()) {
      loads_.tiers_.counters(kPoolLevel).read_bytes += size_bytes;
      loads_.tiers_.counters(kPoolLevel).read_latency.Record(now - began);
    } else {
      blocks_->RecordError(status);
    }
    Step([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      --batches_;
      for (const Ready& member : members) {
        copied_[member.at] = status.ok() && !member.damaged && !member.miscopied;
        if (!status.ok() || member.miscopied) Fail(member.at, Miss::kCopyFailed);
        if (!member.damaged) continue;
        pool_damaged_ = promotes_ = true;
        if (member.at < end_) Fetch(member.at);
      }
      while (leading_ < copied_.size() && copied_[leading_]) ++leading_;
      last_progress_ = std::max(last_progress_, now);
      if (!followed() || blocks_->ReportProgress(PositionsBefore(leading_))) delivered_ = leading_;
    });
  }

  // Runs once, without the lock, since no step changes anything after `finished_`. It releases
  // everything before it answers.
  void Finish() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    const Chain& chain = lease_->chain();
    const uint32_t start = blocks_->start();
    const auto end = static_cast<uint32_t>(blocks_->end());
    TransferResult result{.count = end - start};
    // A call for no chunks is how a client gives up the later parts.
    const bool fell_short =
        delivered_ < chunks_.size() || (start == end && others_.chunks_after > 0);
    if (fell_short) {
      result = {chain.space().plain() ? static_cast<uint32_t>(delivered_) : 0, NameOf(failure_)};
      if (failure_ == Miss::kDamaged) SuspectUnreadChunks();
    }
    QueueForPatrol();
    // Promoted chunks entered the pool head first, so the head would be evicted first. Touch
    // reverses that.
    if (promotes_) {
      pool_.arena().Touch(chain.ids().first(chain.Index(end, 0)), loads_.accesses_.Recall(chain));
    }
    const bool will_be_retried = others_.retries_failed_copy && failure_ == Miss::kCopyFailed &&
                                 PositionsBefore(delivered_) == 0;
    if (!will_be_retried) Settle(result.count, fell_short);
    lease_ = nullptr;
    blocks_ = nullptr;
    loads_.latency_.Record(clock_.Now() - began_);
    {
      MutexLock lock(loads_.mutex_);
      loads_.loads_.erase(shared_from_this());
    }
    std::exchange(done_, nullptr)(std::move(result));
  }

  void QueueForPatrol() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    std::vector<ChunkId> ids;
    for (size_t at = 0; at < std::min(leading_, PatrolQueue::kMaxChunks); ++at) {
      if (chunks_[at].level == kPoolLevel && !CanVerify(at)) ids.push_back(ChunkAt(at).id);
    }
    if (!ids.empty()) loads_.verifier_.patrol_queue().AddUnchecked(ids);
  }

  void SuspectUnreadChunks() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    for (size_t at = leading_; at < chunks_.size(); ++at) {
      if (!copied_[at]) Suspect(ChunkAt(at).id);
    }
    const auto end = static_cast<uint32_t>(blocks_->end());
    for (const FoundChunk& later : ChunksBetween(*lease_, end, end + others_.chunks_after)) {
      Suspect(lease_->chain().ids()[later.index]);
    }
  }

  void Suspect(const ChunkId& id) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    loads_.verifier_.suspects().Add(id);
    if (!pool_damaged_) return;
    // A store replaces the pool's copy of a suspect only if that is not trusted.
    if (const Pin pin = pool_.arena().Find(id); pin && pin.sealed()) pin.Distrust();
  }

  // Tells the lease what has arrived. A load of several groups or a window is all or nothing, so
  // its parts are settled together, by the last one or the one that fails. A client that follows
  // such a load's progress still uses the leading positions, and those count as hits.
  void Settle(uint32_t count, bool fell_short) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    const bool plain = lease_->chain().space().plain();
    if (!plain && !fell_short && others_.chunks_after > 0) return;
    const uint32_t start = blocks_->start() - (plain ? 0 : others_.chunks_before);
    const uint32_t end = blocks_->end() + (fell_short ? others_.chunks_after : 0);
    const uint32_t delivered = !plain && followed() ? PositionsBefore(delivered_) : count;
    const uint32_t arrived_end = fell_short ? start + delivered : end;
    const bool settled = lease_->Settle(start, arrived_end, end, failure_);
    loads_.leases_.AfterLoad(lease_id_, arrived_end > start, settled);
  }

  const InflightGuard inflight_;
  LoadPath& loads_;
  Pool& pool_;
  const Clock& clock_;
  const OtherParts others_;
  const LeaseId lease_id_;
  const Origin stamp_;
  const absl::Time began_;
  const Timeouts timeouts_;
  // These do not change until Finish.
  std::unique_ptr<EngineBlocks> blocks_;
  std::shared_ptr<Lease> lease_;
  const absl::Span<const FoundChunk> chunks_;
  TransferDone done_;

  Mutex mutex_{LockRank::kTransfer};
  LoadPins pins_;  // Under the lock, apart from FindExpiry.
  std::vector<bool> copied_ ABSL_GUARDED_BY(mutex_);
  size_t leading_ ABSL_GUARDED_BY(mutex_) = 0;  // The first chunk that is not copied.
  size_t next_ ABSL_GUARDED_BY(mutex_) = 0;     // The first that is not asked for.
  size_t end_ ABSL_GUARDED_BY(mutex_);          // The first that will not be delivered.
  // The first that the client cannot know to be copied. It stays behind `leading_` once a client
  // that follows the load has cancelled it.
  size_t delivered_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Time last_progress_ ABSL_GUARDED_BY(mutex_);
  Miss failure_ ABSL_GUARDED_BY(mutex_) = Miss::kCancelled;
  std::deque<Ready> ready_ ABSL_GUARDED_BY(mutex_);
  uint64_t ready_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t fetching_chunks_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t fetching_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  int batches_ ABSL_GUARDED_BY(mutex_) = 0;
  bool promotes_ ABSL_GUARDED_BY(mutex_) = false;
  bool pool_damaged_ ABSL_GUARDED_BY(mutex_) = false;
  bool finished_ ABSL_GUARDED_BY(mutex_) = false;
};

absl::Status LoadPath::Start(std::unique_ptr<EngineBlocks> blocks, OtherParts others,
                             LeaseId lease_id, std::shared_ptr<Lease> lease, Timeouts timeouts,
                             TransferDone& done) {
  KVLOFT_ASSIGN_OR_RETURN(const auto chunks, ChunksToLoad(*lease, *blocks, others));
  if (others.chunks_after == 0) lease->CancelReadAhead();
  const auto load = std::make_shared<Load>(*this, std::move(blocks), others, lease_id,
                                           std::move(lease), chunks, timeouts, std::move(done));
  {
    MutexLock lock(mutex_);
    loads_.insert(load);
  }
  load->Check(false);
  return absl::OkStatus();
}

void LoadPath::CancelExpired(bool all) {
  std::vector<std::shared_ptr<Load>> loads;
  {
    MutexLock lock(mutex_);
    loads.assign(loads_.begin(), loads_.end());
  }
  for (const auto& load : loads) {
    leases_.Renew(load->lease_id());
    load->Check(all);
  }
}

size_t LoadPath::size() const {
  MutexLock lock(mutex_);
  return loads_.size();
}

}  // namespace kvloft
