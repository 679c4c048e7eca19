// One rank of a simulated engine: its attachment, its fence page and its KV memory. A chunk is two
// blocks, and each block is split between the engine's ranks.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "common/fence.h"
#include "server/cache/cache.h"
#include "tests/simulation/model.h"

namespace kvloft::simulation {

// A transfer's result, once it has come.
class Answer {
 public:
  TransferDone Callback();
  const absl::StatusOr<TransferResult>& Await() const;

 private:
  std::optional<absl::StatusOr<TransferResult>> result_;
};

struct Copier {
  ThreadPool* workers = nullptr;
  // A GPU copies in small batches that take time and may fail, and leaves the checksum for later.
  bool gpu = false;
  uint64_t failure_odds = 0;
};

class Rank {
 public:
  Rank(Cache& cache, const NamespaceSpec& spec, NamespaceId namespace_id, uint32_t rank,
       uint32_t ranks, const Copier& copier);

  AttachmentId attachment() const { return attachment_; }
  FenceSlot& fence() const { return fence_.slot(0); }
  // Begins a transfer of these positions.
  TransferParams OfferBlocks(uint32_t start, uint32_t end);

  // Between the rank's blocks and its share of a whole chunk.
  void Put(uint32_t group, uint32_t position, absl::Span<const uint64_t> chunk);
  void Take(uint32_t group, uint32_t position, absl::Span<uint64_t> chunk) const;
  uint64_t FirstWord(uint32_t group, uint32_t position) const { return *Block(group, position, 0); }
  // What an engine does with blocks that are its own again.
  void Reuse();
  bool OnlyReused() const;

 private:
  uint64_t* Block(uint32_t group, uint32_t position, uint32_t half) const;

  const std::string tenant_;
  const uint32_t rank_;
  const uint32_t ranks_;
  const AttachmentId attachment_;
  const FencePage fence_;
  std::vector<size_t> group_offsets_;  // In words, like the next.
  std::vector<size_t> block_sizes_;
  // The cache may copy to it for a while after the rank has died.
  const std::shared_ptr<std::vector<uint64_t>> words_ = std::make_shared<std::vector<uint64_t>>();
  MemoryId memory_{};
  uint64_t generation_ = 0;
};

}  // namespace kvloft::simulation
