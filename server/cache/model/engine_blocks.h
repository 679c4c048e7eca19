// The engine's end of one transfer: checked block ids, the memory they are in, and the fence that
// guards them. Immutable, so any thread may call it.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "server/cache/model/attachments.h"

namespace kvloft {

// The copies of one EngineMemory::Copy, as they are gathered.
struct Batch {
  uint64_t CopyBytes() const {
    uint64_t size_bytes = 0;
    for (const CopyRange& range : ranges) size_bytes += range.rows * range.size_bytes;
    return size_bytes;
  }

  std::vector<CopyRange> ranges;
  uint64_t rows = 0;         // Of all ranges. A copier may have to take them one by one.
  uint64_t chunk_bytes = 0;  // Of the whole chunks, whatever this rank's share.
};

class EngineBlocks {
 public:
  static absl::StatusOr<std::unique_ptr<EngineBlocks>> Of(std::shared_ptr<Attachment> attachment,
                                                          TransferParams params);
  // Whole chunks, one after another, in the daemon's own memory. No fence guards them.
  static absl::StatusOr<std::unique_ptr<EngineBlocks>> Inline(
      std::shared_ptr<const Namespace> space, uint32_t start, Bytes chunks, ThreadPool& workers);

  EngineBlocks(const EngineBlocks&) = delete;
  EngineBlocks& operator=(const EngineBlocks&) = delete;
  ~EngineBlocks();

  // Null for an inline transfer.
  const std::shared_ptr<Attachment>& attachment() const { return attachment_; }
  const Registration& registration() const { return *registration_; }
  EngineMemory& memory() const { return *registration_->memory; }
  uint64_t generation() const { return generation_; }
  uint32_t start() const { return start_; }
  uint64_t end() const { return uint64_t{start_} + count_; }

  // Whether the client gave all the blocks of this chunk.
  bool Has(uint32_t position, uint32_t group) const;
  // The same for at least one block. The chunk must lie from start() to end().
  bool HasAny(uint32_t position, uint32_t group) const;
  // Of the whole chunks that fill a batch.
  uint64_t batch_bytes() const { return batch_bytes_; }
  bool Full(const Batch& batch) const;
  void Plan(Direction direction, const ChunkInfo& chunk, uint32_t group,
            absl::Span<const Bytes> pages, Batch& batch) const;

  // See FenceSlot. Both fail once the attachment has ended, too.
  bool Wanted() const;
  bool Claim() const;
  void Unclaim() const;
  // Tells the client that a batch has been copied, and how many leading chunks have arrived. False
  // if the client has taken the transfer back, and so will not learn of it.
  bool ReportProgress(uint32_t arrived_chunks) const;

  void RecordError(const absl::Status& error) const;

 private:
  EngineBlocks(std::shared_ptr<const Registration> registration, uint32_t start,
               std::vector<std::vector<int32_t>> blocks);
  absl::Status CheckBlocks();
  absl::Span<const int32_t> BlocksOf(uint32_t position, uint32_t group) const;

  const std::shared_ptr<const Registration> registration_;
  const uint32_t start_;
  const std::vector<std::vector<int32_t>> blocks_;
  const uint64_t batch_bytes_;
  uint32_t count_ = 0;
  std::shared_ptr<Attachment> attachment_;
  FenceSlot* fence_ = nullptr;
  LoadProgress* progress_ = nullptr;
  uint64_t generation_ = 0;
};

}  // namespace kvloft
