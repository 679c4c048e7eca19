#include "server/cache/model/chain.h"

#include <algorithm>
#include <utility>

namespace kvloft {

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

}  // namespace kvloft
