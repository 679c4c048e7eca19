#include "server/cache/model/engine_blocks.h"

#include <algorithm>
#include <numeric>

#include "common/status.h"
#include "server/transfer/host_memory.h"

namespace kvloft {
namespace {

constexpr uint64_t kBatchRows = 65536;
// Bounds the pins of a rank with a very small share.
constexpr uint64_t kMaxBatchScale = 8;

// A DMA batch must be long in the bytes that this rank moves, which may be an eighth of the
// chunks'.
uint64_t BatchBytesOf(const Registration& registration) {
  const EngineMemory& memory = *registration.memory;
  if (!memory.copies_by_dma()) return memory.batch_bytes();
  uint64_t part_bytes = 0;
  uint64_t share_bytes = 0;
  for (const Layout& layout : *registration.layouts) {
    part_bytes += layout.part_bytes();
    share_bytes += layout.share_bytes();
  }
  return memory.batch_bytes() *
         std::min(part_bytes / std::max<uint64_t>(share_bytes, 1), kMaxBatchScale);
}

}  // namespace

absl::StatusOr<std::unique_ptr<EngineBlocks>> EngineBlocks::Of(
    std::shared_ptr<Attachment> attachment, TransferParams params) {
  KVLOFT_ASSIGN_OR_RETURN(auto registration, attachment->FindMemory(params.memory));
  std::unique_ptr<EngineBlocks> blocks(
      new EngineBlocks(std::move(registration), params.start, std::move(params.blocks)));
  KVLOFT_RETURN_IF_ERROR(blocks->CheckBlocks());
  if (params.fence_generation == 0) {
    return InvalidArgument("the transfer has no fence; name a slot and a generation above 0");
  }
  KVLOFT_ASSIGN_OR_RETURN(const FencePage* const page, attachment->FindFence());
  if (params.fence_slot >= FencePage::kSlots) {
    return InvalidArgument("the fence slot is ", params.fence_slot, "; it must be below ",
                           FencePage::kSlots);
  }
  blocks->fence_ = &page->slot(params.fence_slot);
  blocks->progress_ = &page->progress(params.fence_slot);
  blocks->generation_ = params.fence_generation;
  KVLOFT_RETURN_IF_ERROR(attachment->BeginTransfer());
  blocks->attachment_ = std::move(attachment);
  return blocks;
}

absl::StatusOr<std::unique_ptr<EngineBlocks>> EngineBlocks::Inline(
    std::shared_ptr<const Namespace> space, uint32_t start, Bytes chunks, ThreadPool& workers) {
  const uint64_t chunk_bytes = space->spec().groups[0].chunk_bytes;
  if (chunks.size() % chunk_bytes != 0) {
    return InvalidArgument("the data is ", chunks.size(), " bytes long, not whole chunks of ",
                           chunk_bytes);
  }
  std::vector<int32_t> ids(chunks.size() / chunk_bytes);
  std::iota(ids.begin(), ids.end(), 0);
  // A layout needs at least one block, even where none is used.
  const uint32_t block_count = std::max<uint32_t>(ids.size(), 1);
  const LayoutSpec layout{
      .block_count = block_count,
      .pieces = {{.block_stride_bytes = chunk_bytes, .size_bytes = chunk_bytes}}};
  KVLOFT_ASSIGN_OR_RETURN(
      auto registration,
      Registration::Create(std::move(space),
                           BorrowHostMemory({chunks.data(), block_count * chunk_bytes}, workers),
                           {layout}));
  std::unique_ptr<EngineBlocks> blocks(new EngineBlocks(std::move(registration), start, {ids}));
  KVLOFT_RETURN_IF_ERROR(blocks->CheckBlocks());
  return blocks;
}

EngineBlocks::EngineBlocks(std::shared_ptr<const Registration> registration, uint32_t start,
                           std::vector<std::vector<int32_t>> blocks)
    : registration_(std::move(registration)),
      start_(start),
      blocks_(std::move(blocks)),
      batch_bytes_(BatchBytesOf(*registration_)) {}

EngineBlocks::~EngineBlocks() {
  if (attachment_ != nullptr) attachment_->EndTransfer();
}

absl::Status EngineBlocks::CheckBlocks() {
  const std::vector<Layout>& layouts = *registration_->layouts;
  if (blocks_.size() != layouts.size()) {
    return InvalidArgument("there are ", blocks_.size(), " lists of block ids for ", layouts.size(),
                           " groups; send one for each");
  }
  count_ = blocks_[0].size() / layouts[0].blocks_per_chunk();
  for (size_t group = 0; group < layouts.size(); ++group) {
    const Layout& layout = layouts[group];
    if (blocks_[group].size() != uint64_t{count_} * layout.blocks_per_chunk()) {
      return InvalidArgument("group ", group, " has ", blocks_[group].size(), " block ids; send ",
                             layout.blocks_per_chunk(),
                             " for each chunk, and as many chunks in every group");
    }
    for (const int32_t id : blocks_[group]) {
      if (id >= int64_t{layout.block_count()}) {
        return InvalidArgument("block id ", id, " is out of range; group ", group, " has ",
                               layout.block_count(), " blocks");
      }
    }
  }
  return absl::OkStatus();
}

absl::Span<const int32_t> EngineBlocks::BlocksOf(uint32_t position, uint32_t group) const {
  const size_t per_chunk = (*registration_->layouts)[group].blocks_per_chunk();
  return absl::MakeConstSpan(blocks_[group]).subspan((position - start_) * per_chunk, per_chunk);
}

bool EngineBlocks::Has(uint32_t position, uint32_t group) const {
  return position >= start_ && position < end() &&
         std::ranges::all_of(BlocksOf(position, group), [](int32_t id) { return id >= 0; });
}

bool EngineBlocks::HasAny(uint32_t position, uint32_t group) const {
  return std::ranges::any_of(BlocksOf(position, group), [](int32_t id) { return id >= 0; });
}

bool EngineBlocks::Full(const Batch& batch) const {
  return batch.chunk_bytes >= batch_bytes_ || batch.rows >= kBatchRows;
}

void EngineBlocks::Plan(Direction direction, const ChunkInfo& chunk, uint32_t group,
                        absl::Span<const Bytes> pages, Batch& batch) const {
  const Layout& layout = (*registration_->layouts)[group];
  const size_t first = batch.ranges.size();
  if (memory().copies_by_dma()) {
    layout.PlanRows(direction, BlocksOf(chunk.position, group), pages, batch.ranges);
  } else {
    layout.Plan(direction, BlocksOf(chunk.position, group), pages, batch.ranges);
  }
  for (size_t i = first; i < batch.ranges.size(); ++i) batch.rows += batch.ranges[i].rows;
  batch.chunk_bytes += chunk.size_bytes;
}

bool EngineBlocks::Wanted() const {
  return attachment_ == nullptr || (!attachment_->ended() && fence_->Wanted(generation_));
}

bool EngineBlocks::Claim() const {
  return attachment_ == nullptr || (!attachment_->ended() && fence_->Claim(generation_));
}

void EngineBlocks::Unclaim() const {
  if (attachment_ != nullptr) fence_->Unclaim();
}

bool EngineBlocks::ReportProgress(uint32_t arrived_chunks) const {
  if (attachment_ == nullptr || !Claim()) return false;
  progress_->Report(arrived_chunks);
  Unclaim();
  return true;
}

void EngineBlocks::RecordError(const absl::Status& error) const {
  if (attachment_ != nullptr) attachment_->RecordError(error);
}

}  // namespace kvloft
