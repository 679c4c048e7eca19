#include "tests/simulation/rank.h"

#include <algorithm>
#include <cstring>

#include "server/transfer/host_memory.h"
#include "tests/simulation/machine/dice.h"
#include "tests/simulation/machine/report.h"
#include "tests/simulation/machine/scheduler.h"

namespace kvloft::simulation {
namespace {

constexpr uint32_t kBlocks = 2 * kMaxChunks;
constexpr uint64_t kReused = 0x5c5c5c5c5c5c5c5c;

int32_t BlockId(uint32_t position, uint32_t half) { return (2 * position + half) * 3 % kBlocks; }

class GpuMemory final : public EngineMemory {
 public:
  GpuMemory(Bytes bytes, const Copier& copier)
      : bytes_(bytes), size_bytes_(bytes.size()), copier_(copier) {}

  absl::string_view copy_path() const override { return "cuda-ipc"; }
  bool copies_by_dma() const override { return true; }
  uint64_t batch_bytes() const override { return 2 * kPageBytes; }
  int batches_in_flight() const override { return 2; }
  absl::Span<const uint64_t> region_sizes() const override { return {&size_bytes_, 1}; }

  void Copy(Direction direction, std::vector<CopyRange> ranges, Done done) override {
    copier_.workers->Post([=, this, ranges = std::move(ranges), done = std::move(done)]() mutable {
      for (const CopyRange& range : ranges) {
        Sleep(absl::Microseconds(dice.Below(100)));
        if (dice.OneIn(copier_.failure_odds)) return done(absl::InternalError("the copy failed"));
        for (uint64_t row = 0; row < range.rows; ++row) {
          std::byte* const engine =
              bytes_.data() + range.region_offset_bytes + row * range.region_pitch_bytes;
          std::byte* const host = range.host + row * range.host_pitch_bytes;
          const bool in = direction == Direction::kToEngine;
          std::memcpy(in ? engine : host, in ? host : engine, range.size_bytes);
        }
      }
      done(absl::OkStatus());
    });
  }

 private:
  const Bytes bytes_;
  const uint64_t size_bytes_;
  const Copier copier_;
};

}  // namespace

TransferDone Answer::Callback() {
  result_.reset();
  return [this](absl::StatusOr<TransferResult> result) {
    if (result_) Violation("a transfer was answered twice");
    result_ = std::move(result);
    WakeAll(this);
  };
}

const absl::StatusOr<TransferResult>& Answer::Await() const {
  while (!result_) Wait(this);
  return *result_;
}

Rank::Rank(Cache& cache, const NamespaceSpec& spec, NamespaceId namespace_id, uint32_t rank,
           uint32_t ranks, const Copier& copier)
    : tenant_(spec.tenant),
      rank_(rank),
      ranks_(ranks),
      attachment_(Must(cache.Attach({.rank = rank, .ranks = ranks, .tenant = tenant_}))),
      fence_(Must(Mapping::OfFile(Must(cache.OpenFence(attachment_, tenant_)).get(),
                                  FencePage::kSizeBytes))) {
  std::vector<LayoutSpec> layouts;
  size_t size_words = 0;
  for (const GroupSpec& group : spec.groups) {
    const uint64_t block_bytes = group.chunk_bytes / 2 / ranks;
    const PieceSpec piece{.offset_bytes = size_words * sizeof(uint64_t),
                          .block_stride_bytes = block_bytes,
                          .size_bytes = block_bytes,
                          .part_offset_bytes = rank * block_bytes};
    layouts.push_back({.blocks_per_chunk = 2, .block_count = kBlocks, .pieces = {piece}});
    group_offsets_.push_back(size_words);
    block_sizes_.push_back(block_bytes / sizeof(uint64_t));
    size_words += kBlocks * block_sizes_.back();
  }
  words_->resize(size_words);
  const Bytes bytes(reinterpret_cast<std::byte*>(words_->data()), size_words * sizeof(uint64_t));
  const std::shared_ptr<EngineMemory> memory = copier.gpu
                                                   ? std::make_shared<GpuMemory>(bytes, copier)
                                                   : BorrowHostMemory(bytes, *copier.workers);
  memory->OnUnmapped([words = words_] {});  // The words must outlive the last copy.
  memory_ = Must(cache.RegisterMemory(attachment_, namespace_id, memory, layouts, tenant_));
}

TransferParams Rank::OfferBlocks(uint32_t start, uint32_t end) {
  std::vector<int32_t> ids;
  for (uint32_t position = start; position < end; ++position) {
    ids.insert(ids.end(), {BlockId(position, 0), BlockId(position, 1)});
  }
  fence().Begin(++generation_);
  return {.attachment = attachment_,
          .memory = memory_,
          .start = start,
          .blocks = std::vector(block_sizes_.size(), ids),
          .fence_generation = generation_,
          .tenant = tenant_};
}

uint64_t* Rank::Block(uint32_t group, uint32_t position, uint32_t half) const {
  return &(*words_)[group_offsets_[group] + BlockId(position, half) * block_sizes_[group]];
}

void Rank::Put(uint32_t group, uint32_t position, absl::Span<const uint64_t> chunk) {
  const size_t size = block_sizes_[group];
  for (const uint32_t half : {0, 1}) {
    std::copy_n(&chunk[(half * ranks_ + rank_) * size], size, Block(group, position, half));
  }
}

void Rank::Take(uint32_t group, uint32_t position, absl::Span<uint64_t> chunk) const {
  const size_t size = block_sizes_[group];
  for (const uint32_t half : {0, 1}) {
    std::copy_n(Block(group, position, half), size, &chunk[(half * ranks_ + rank_) * size]);
  }
}

void Rank::Reuse() { std::ranges::fill(*words_, kReused); }

bool Rank::OnlyReused() const {
  return std::ranges::all_of(*words_, [](uint64_t word) { return word == kReused; });
}

}  // namespace kvloft::simulation
