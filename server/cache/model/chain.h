// The chunks of one prompt, head first. A model with several groups of layers has one chunk for
// each group at each position, and that of position p and group g has the index p * groups + g.
// Immutable, so any thread may call it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "server/cache/model/namespaces.h"
#include "server/core/chunk.h"

namespace kvloft {

class Chain {
 public:
  // `stamp` says when the store or lookup began. A later purge of its scope cancels that work.
  Chain(std::shared_ptr<const Namespace> space, absl::Span<const Key> keys,
        const Origin& stamp = {});

  const Namespace& space() const { return *namespace_; }
  const Origin& stamp() const { return stamp_; }
  absl::Span<const ChunkId> ids() const { return ids_; }
  uint32_t positions() const { return positions_; }
  // The StableHash of each chunk, and of the first chunk of each position. The first use computes
  // them.
  absl::Span<const uint64_t> hashes() const;
  absl::Span<const uint64_t> position_hashes() const;
  size_t Index(uint32_t position, uint32_t group) const {
    return size_t{position} * namespace_->groups() + group;
  }
  uint32_t GroupAt(size_t index) const { return index % namespace_->groups(); }
  ChunkInfo At(size_t index) const {
    return namespace_->Chunk(GroupAt(index), index / namespace_->groups(), ids_[index].key);
  }

 private:
  const std::shared_ptr<const Namespace> namespace_;
  const Origin stamp_;
  const uint32_t positions_;
  std::vector<ChunkId> ids_;
  mutable std::once_flag hashed_;
  mutable std::vector<uint64_t> hashes_;
  mutable std::vector<uint64_t> position_hashes_;  // Empty with one group.
};

// Makes a chain that holds a claim on the process's MemoryBudget for as long as it exists. Returns
// ResourceExhausted if a long chain does not fit.
absl::StatusOr<std::shared_ptr<const Chain>> NewChain(std::shared_ptr<const Namespace> space,
                                                      absl::Span<const Key> keys,
                                                      const Origin& stamp);

}  // namespace kvloft
