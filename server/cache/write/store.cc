#include "server/cache/write/store.h"

#include <algorithm>

#include "common/status.h"

namespace kvloft {
namespace {

std::vector<bool> WithBlocks(const Chain& chain, const EngineBlocks& blocks) {
  std::vector<bool> with_blocks(chain.ids().size());
  for (size_t index = chain.Index(blocks.start(), 0); index < with_blocks.size(); ++index) {
    with_blocks[index] = blocks.Has(chain.At(index).position, chain.GroupAt(index));
  }
  return with_blocks;
}

}  // namespace

Store::Store(const Reservation::Dependencies& cache, std::shared_ptr<const Chain> chain,
             const EngineBlocks& some_slice, uint32_t slices, Reservation::Terms terms)
    : cache_(cache),
      chain_(std::move(chain)),
      slices_(slices),
      with_blocks_(WithBlocks(*chain_, some_slice)),
      terms_(std::move(terms)) {}

absl::StatusOr<std::shared_ptr<Reservation>> Store::Join(const Chain& chain,
                                                         const EngineBlocks& blocks,
                                                         uint32_t slices) {
  MutexLock lock(mutex_);
  joined_.push_back(blocks.registration().layouts);
  if (absl::Status status = CheckFit(chain, blocks, slices); !status.ok()) {
    AbortLocked(StoreDrop::kIncomplete);
    return status;
  }
  // Reserve only after the check, so that an invalid request evicts nothing.
  if (joined_.size() == 1 && !aborted_) {
    reservation_ = std::make_shared<Reservation>(cache_, chain_, blocks, slices_, terms_);
    result_ = reservation_->result();
  }
  if (reservation_ != nullptr && blocks.attachment() != nullptr) {
    ranks_.push_back(blocks.attachment());
  }
  return reservation_;
}

TransferResult Store::EndSlice(std::optional<StoreDrop> failure,
                               std::shared_ptr<Reservation>& to_publish) {
  MutexLock lock(mutex_);
  if (failure) AbortLocked(*failure);
  if (++ended_slices_ == slices_) to_publish = std::move(reservation_);
  TransferResult result = result_;
  if (failure == StoreDrop::kCopyFailed) result.reason = NameOf(*failure);
  return result;
}

void Store::Abort(StoreDrop reason) {
  MutexLock lock(mutex_);
  AbortLocked(reason);
}

void Store::AbortIfItBlocksPurge() {
  MutexLock lock(mutex_);
  if (reservation_ == nullptr) return;
  if (const std::optional<StoreDrop> reason = reservation_->BlocksPurge()) AbortLocked(*reason);
}

bool Store::Orphaned() const {
  MutexLock lock(mutex_);
  return std::ranges::any_of(ranks_, &Attachment::ended);
}

bool Store::has_reservation() const {
  MutexLock lock(mutex_);
  return reservation_ != nullptr;
}

absl::Status Store::CheckFit(const Chain& chain, const EngineBlocks& blocks,
                             uint32_t slices) const {
  if (&chain != chain_.get() && (slices != slices_ || chain.ids() != chain_->ids() ||
                                 WithBlocks(chain, blocks) != with_blocks_)) {
    return InvalidArgument("the slices of a store must agree on its keys, its chunks and slices; ",
                           "give each store an id of its own");
  }
  if (joined_.size() < slices_) return absl::OkStatus();
  for (uint32_t group = 0; group < chain.space().groups(); ++group) {
    std::vector<const Layout*> layouts;
    layouts.reserve(joined_.size());
    for (const auto& slice : joined_) layouts.push_back(&(*slice)[group]);
    if (const absl::Status status = Layout::CheckTiling(layouts); !status.ok()) {
      return WithContext(absl::StrCat("group ", group), status);
    }
  }
  return absl::OkStatus();
}

void Store::AbortLocked(StoreDrop reason) {
  aborted_ = true;
  if (reservation_ == nullptr) return;
  reservation_->Abort(reason);
  // A client that is told of a failed copy gives up direct copies, so EndSlice tells only the slice
  // whose own copy it was.
  result_ = {reservation_->held_already(),
             NameOf(reason == StoreDrop::kCopyFailed ? StoreDrop::kIncomplete : reason)};
  reservation_ = nullptr;
  ranks_.clear();  // A dead rank's fence page must not wait for the late slices.
}

}  // namespace kvloft
