#include "server/cache/stores.h"

#include <algorithm>

#include "common/status.h"

namespace kvloft {
namespace {

constexpr uint32_t kMaxSlices = 1024;
constexpr size_t kMaxStoreIdBytes = 64;
constexpr size_t kMaxWaitingStores = 4096;
constexpr absl::Duration kSliceTimeout = absl::Seconds(30);

}  // namespace

// Copies one rank's share of a store, a few batches at a time so that loads can pass between them.
class Stores::Slice : public std::enable_shared_from_this<Slice> {
 public:
  Slice(Stores& stores, Joined joined, std::unique_ptr<EngineBlocks> blocks, TransferDone done)
      : ticket_(stores.hierarchy_.activity.Issue()),
        stores_(stores),
        hierarchy_(stores.hierarchy_),
        began_(hierarchy_.clock.Now()),
        store_(std::move(joined.store)),
        reservation_(std::move(joined.reservation)),
        rooms_(reservation_ != nullptr ? reservation_->rooms() : Rooms()),
        blocks_(std::move(blocks)),
        done_(std::move(done)) {
    ++stores_.slices_;
  }

  // On a worker thread.
  void Run() {
    const bool backed = std::ranges::all_of(
        rooms_, [this](const auto& room) { return hierarchy_.pool.Back(room.pin).ok(); });
    Step(0, backed ? std::nullopt : std::optional(StoreDrop::kNoMemory));
  }

 private:
  using Rooms = absl::Span<Reservation::Room>;

  void Step(int ended_batches, std::optional<StoreDrop> failure) {
    {
      MutexLock lock(mutex_);
      batches_ -= ended_batches;
      if (!failure_) failure_ = failure;
      // The check after the last batch is the one that counts: it proves that the client had not
      // taken its blocks back while any of them was being read.
      if (!failure_ && !blocks_->Wanted()) failure_ = StoreDrop::kCancelled;
      while (!failure_ && next_ < rooms_.size() &&
             batches_ < blocks_->memory().batches_in_flight()) {
        StartBatch();
      }
      if (batches_ > 0) return;
      failure = failure_;
    }
    Finish(failure);
  }

  void StartBatch() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    Batch batch;
    const size_t first = next_;
    for (; next_ < rooms_.size() && !blocks_->Full(batch); ++next_) {
      const Reservation::Room& room = rooms_[next_];
      blocks_->Plan(Direction::kFromEngine, room.pin.chunk(),
                    reservation_->chain().GroupAt(room.index), hierarchy_.pool.Pages(room.pin),
                    batch);
    }
    ++batches_;
    blocks_->memory().Copy(Direction::kFromEngine, std::move(batch.ranges),
                           [self = shared_from_this(), rooms = rooms_.subspan(first, next_ - first),
                            began = hierarchy_.clock.Now()](const absl::Status& status) {
                             self->Copied(rooms, began, status);
                           });
  }

  void Copied(Rooms rooms, absl::Time began, const absl::Status& status) {
    if (!status.ok()) {
      blocks_->NoteError(status);
      return Step(1, StoreDrop::kCopyFailed);
    }
    hierarchy_.counters[kPoolLevel].write_latency.Record(hierarchy_.clock.Now() - began);
    if (store_->slices() == 1 && blocks_->memory().copies_on_cpu()) {
      for (Reservation::Room& room : rooms) {
        room.checksum = Checksum(room.pin.chunk(), hierarchy_.pool.Pages(room.pin));
      }
    }
    Step(1, std::nullopt);
  }

  void Finish(std::optional<StoreDrop> failure) {
    blocks_ = nullptr;
    reservation_ = nullptr;
    // Before any slice is answered as the last, so that a drain after that answer waits for it.
    Ticket undrained = stores_.undrained_.Issue();
    std::shared_ptr<Reservation> whole;
    TransferResult result = store_->EndSlice(failure, whole);
    if (whole != nullptr) whole->Publish(stores_.cascades_, undrained);
    whole = nullptr;
    undrained = nullptr;
    stores_.latency_.Record(hierarchy_.clock.Now() - began_);
    --stores_.slices_;
    std::exchange(done_, nullptr)(std::move(result));
  }

  const Ticket ticket_;
  Stores& stores_;
  Hierarchy& hierarchy_;
  const absl::Time began_;
  const std::shared_ptr<Store> store_;
  // These do not change until Finish.
  std::shared_ptr<Reservation> reservation_;
  const Rooms rooms_;
  std::unique_ptr<EngineBlocks> blocks_;
  TransferDone done_;

  Mutex mutex_;
  size_t next_ ABSL_GUARDED_BY(mutex_) = 0;
  int batches_ ABSL_GUARDED_BY(mutex_) = 0;
  std::optional<StoreDrop> failure_ ABSL_GUARDED_BY(mutex_);
};

Stores::Stores(Hierarchy& hierarchy) : hierarchy_(hierarchy) {
  for (Level level = 1; level < hierarchy.end_level(); ++level) {
    cascades_.push_back(std::make_unique<Cascade>(hierarchy, level));
  }
}

absl::Status Stores::Start(std::unique_ptr<EngineBlocks> blocks, absl::Span<const Key> keys,
                           uint32_t slices, const std::string& store_id, TransferDone& done) {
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
  const auto chain = std::make_shared<const Chain>(blocks->registration().space, keys);
  KVLOFT_ASSIGN_OR_RETURN(Joined joined, Join(chain, *blocks, std::max(slices, 1U), store_id));
  hierarchy_.workers.Post(
      [slice = std::make_shared<Slice>(*this, std::move(joined), std::move(blocks),
                                       std::move(done))] { slice->Run(); });
  return absl::OkStatus();
}

absl::StatusOr<Stores::Joined> Stores::Join(const std::shared_ptr<const Chain>& chain,
                                            const EngineBlocks& blocks, uint32_t slices,
                                            const std::string& store_id) {
  Joined joined{.store = std::make_shared<Store>(hierarchy_, chain, blocks, slices)};
  if (slices == 1) {
    KVLOFT_ASSIGN_OR_RETURN(joined.reservation, joined.store->Join(*chain, blocks, slices));
    return joined;
  }
  const std::pair key(chain->space().id(), store_id);
  MutexLock lock(mutex_);
  if (waiting_.size() == kMaxWaitingStores && !waiting_.contains(key)) {
    return absl::ResourceExhaustedError(absl::StrCat(
        kMaxWaitingStores, " stores are waiting for slices; check that every rank sends its own"));
  }
  const Waiting first{joined.store, hierarchy_.clock.Now() + kSliceTimeout};
  joined.store = waiting_.try_emplace(key, first).first->second.store;
  absl::StatusOr<std::shared_ptr<Reservation>> room = joined.store->Join(*chain, blocks, slices);
  if (!joined.store->awaits_slices()) waiting_.erase(key);
  KVLOFT_ASSIGN_OR_RETURN(joined.reservation, std::move(room));
  return joined;
}

void Stores::EndUnwanted(bool all) {
  const absl::Time now = hierarchy_.clock.Now();
  MutexLock lock(mutex_);
  absl::erase_if(waiting_, [&](const auto& entry) {
    const auto& [store, deadline] = entry.second;
    const bool overdue = all || now >= deadline;
    if (overdue || store->Orphaned()) store->GiveUp(StoreDrop::kIncomplete);
    return overdue;
  });
}

size_t Stores::size() const {
  MutexLock lock(mutex_);
  return slices_ + std::ranges::count_if(waiting_, [](const auto& entry) {
           return entry.second.store->holds_room();
         });
}

}  // namespace kvloft
