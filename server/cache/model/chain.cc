#include "server/cache/model/chain.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/fair_limiter.h"
#include "common/memory_budget.h"
#include "common/size.h"

namespace kvloft {
namespace {

// These estimate a chain together with the lists that its lookup or store makes from it.
constexpr uint64_t kChainBytesPerChunk = 96;
constexpr uint64_t kChainBytesPerKey = 48;
// Shorter chains are not charged, so that busy buffers never fail the call for an ordinary prompt.
constexpr uint64_t kUnchargedChainBytes = 512 * kKiB;

}  // namespace

Chain::Chain(std::shared_ptr<const Namespace> space, absl::Span<const Key> keys,
             const Origin& stamp)
    : namespace_(std::move(space)),
      stamp_(stamp),
      positions_(keys.size()),
      ids_(keys.size() * namespace_->groups()) {
  const size_t groups = namespace_->groups();
  ChunkId* const ids = ids_.data();
  for (size_t group = 0; group < groups; ++group) {
    const SpaceId space_id = namespace_->space_id(group);
    for (size_t i = 0; i < keys.size(); ++i) ids[i * groups + group] = {space_id, keys[i]};
  }
}

absl::Span<const uint64_t> Chain::hashes() const {
  std::call_once(hashed_, [this] {
    hashes_.resize(ids_.size());
    std::ranges::transform(ids_, hashes_.begin(), StableHash);
    for (uint32_t position = 0; namespace_->groups() > 1 && position < positions_; ++position) {
      position_hashes_.push_back(hashes_[Index(position, 0)]);
    }
  });
  return hashes_;
}

absl::Span<const uint64_t> Chain::position_hashes() const {
  const absl::Span<const uint64_t> all = hashes();
  return namespace_->groups() > 1 ? position_hashes_ : all;
}

absl::StatusOr<std::shared_ptr<const Chain>> NewChain(std::shared_ptr<const Namespace> space,
                                                      absl::Span<const Key> keys,
                                                      const Origin& stamp) {
  const uint64_t size_bytes =
      keys.size() * (kChainBytesPerKey + space->groups() * kChainBytesPerChunk);
  if (size_bytes <= kUnchargedChainBytes) {
    return std::make_shared<const Chain>(std::move(space), keys, stamp);
  }
  MemoryBudget& budget = MemoryBudget::OfProcess();
  MemoryBudget::Claim memory = budget.TakeForBuffer(size_bytes);
  if (memory == nullptr) {
    const uint64_t largest_bytes = budget.largest_buffer_bytes();
    return absl::ResourceExhaustedError(absl::StrCat(
        "the call's ", keys.size() * space->groups(), " chunks (keys times groups) need ",
        FormatSize(size_bytes), " of buffers, and the daemon's memory limit leaves ",
        FormatSize(largest_bytes), " for all calls; ",
        size_bytes <= largest_bytes
            ? "release unused hits and try again"
            : "use larger chunks, raise that limit or lower its pool's size"));
  }
  return WithPermits(std::make_shared<const Chain>(std::move(space), keys, stamp),
                     std::move(memory));
}

}  // namespace kvloft
