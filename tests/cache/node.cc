#include "tests/cache/node.h"

#include <algorithm>

#include "absl/hash/hash.h"
#include "server/tiers/disk/disk_tier.h"
#include "server/transfer/host_memory.h"
#include "tests/support/chunks.h"

namespace kvloft {
namespace {

constexpr uint32_t kBlocks = 2 * Rank::kMaxChunks;

int32_t BlockId(uint32_t position, uint32_t half) { return (2 * position + half) * 37 % kBlocks; }

class GatedDevice final : public Device {
 public:
  GatedDevice(std::unique_ptr<Device> device, DiskGates& gates)
      : device_(std::move(device)), gates_(gates) {}

  void Submit(IoRequest request) override {
    Gate& gate = request.write ? gates_.writes : gates_.reads;
    gate.Pass([this, request = std::move(request)](bool fail) mutable {
      if (fail) {
        request.done = [done = std::move(request.done)](const absl::Status& /*real*/) mutable {
          done(absl::UnavailableError("input/output error"));
        };
      }
      device_->Submit(std::move(request));
    });
  }
  std::string Describe() const override { return device_->Describe(); }

 private:
  const std::unique_ptr<Device> device_;
  DiskGates& gates_;
};

class GatedMemory final : public EngineMemory {
 public:
  GatedMemory(std::shared_ptr<Mapping> mapping, std::shared_ptr<Gate> gate, Node& node)
      : mapping_(std::move(mapping)),
        gate_(std::move(gate)),
        memory_(BorrowHostMemory(mapping_->bytes(), node.workers)),
        checkers_(node.checkers),
        overwrites_loads_(node.engines_overwrite_loads) {}

  absl::string_view copy_path() const override { return memory_->copy_path(); }
  ThreadPool* checkers() const override { return checkers_; }
  uint64_t batch_bytes() const override { return 2 * kChunkBytes; }
  int batches_in_flight() const override { return 2; }
  absl::Span<const uint64_t> region_sizes() const override { return memory_->region_sizes(); }

  void Copy(Direction direction, std::vector<CopyRange> ranges, Done done) override {
    Pass(direction, std::move(ranges), nullptr, std::move(done));
  }
  void CopyAndShow(Direction direction, std::vector<CopyRange> ranges, Show show,
                   Done done) override {
    if (overwrites_loads_ && direction == Direction::kToEngine) {
      show = [memory = mapping_->bytes(), show = std::move(show)](ConstBytes bytes) mutable {
        const auto offset =
            reinterpret_cast<uintptr_t>(bytes.data()) - reinterpret_cast<uintptr_t>(memory.data());
        if (!bytes.empty() && offset < memory.size()) memory[offset] ^= std::byte{1};
        show(bytes);
      };
    }
    Pass(direction, std::move(ranges), std::move(show), std::move(done));
  }

 private:
  void Pass(Direction direction, std::vector<CopyRange> ranges, Show show, Done done) {
    gate_->Pass([memory = memory_, direction, ranges = std::move(ranges), show = std::move(show),
                 done = std::move(done)](bool fail) mutable {
      if (fail) ranges.resize(ranges.size() / 2);
      Done ended = [fail, done = std::move(done)](const absl::Status& status) mutable {
        done(fail ? absl::InternalError("the GPU fell off the bus") : status);
      };
      if (show == nullptr) return memory->Copy(direction, std::move(ranges), std::move(ended));
      memory->CopyAndShow(direction, std::move(ranges), std::move(show), std::move(ended));
    });
  }

  const std::shared_ptr<Mapping> mapping_;
  const std::shared_ptr<Gate> gate_;
  const std::shared_ptr<EngineMemory> memory_;
  ThreadPool* const checkers_;
  const bool overwrites_loads_;
};

}  // namespace

void Gate::Pass(absl::AnyInvocable<void(bool)> work) {
  ++arrivals;
  {
    MutexLock lock(mutex_);
    if (closed_) return held_.push_back(std::move(work));
  }
  work(failing);
}

void Gate::Close() {
  MutexLock lock(mutex_);
  closed_ = true;
}

void Gate::Open() {
  std::vector<absl::AnyInvocable<void(bool)>> held;
  {
    MutexLock lock(mutex_);
    closed_ = false;
    held.swap(held_);
  }
  for (auto& work : held) work(failing);
}

void Gate::Release(size_t index) {
  absl::AnyInvocable<void(bool)> work;
  {
    MutexLock lock(mutex_);
    work = std::move(held_.at(index));
    held_.erase(held_.begin() + index);
  }
  work(failing);
}

size_t Gate::held() const {
  MutexLock lock(mutex_);
  return held_.size();
}

Node::Node(uint64_t pool_chunks, std::vector<uint64_t> disk_chunks, Policy policy)
    : pool_chunks(pool_chunks),
      disk_chunks(std::move(disk_chunks)),
      policy(policy),
      gates(this->disk_chunks.size()) {
  Start();
}

Node::~Node() {
  EXPECT_TRUE(cache == nullptr || Eventually([this] { return Quiet(); }));
  Stop();
}

void Node::Stop() {
  for (DiskGates& disk : gates) disk.reads.Open(), disk.writes.Open();
  cache = nullptr;
  tiers_.clear();
  pool_ = nullptr;
}

void Node::Start() {
  pool_ = Must(Pool::Open({memory_folder_.path(), pool_chunks * kChunkBytes, policy}, {}));
  std::vector<Tier*> tiers;
  for (size_t i = 0; i < disk_chunks.size(); ++i) {
    const auto wrap = [this, i](std::unique_ptr<Device> device) {
      return std::make_unique<GatedDevice>(std::move(device), gates[i]);
    };
    tiers_.push_back(Must(OpenDiskTier({.paths = {FileOf(i + 1, "")},
                                        .size_bytes = disk_chunks[i] * kChunkBytes,
                                        .policy = policy,
                                        .wrap_device = wrap})));
    tiers.push_back(tiers_.back().get());
  }
  if (last_tier != nullptr) tiers.push_back(last_tier);
  cache = std::make_unique<Cache>(*pool_, tiers, workers, clock, options);
}

void Node::RestartWithEmptyPool() {
  Stop();
  std::filesystem::remove_all(memory_folder_.path());
  Start();
}

void Node::Drain() {
  int ticks = 0;
  ASSERT_TRUE(cache->Drain([&ticks] { return ++ticks > 100'000; }));
}

bool Node::Quiet() const {
  const CacheStats stats = Stats();
  return stats.leases == 0 && stats.transfers_in_flight == 0 &&
         std::ranges::all_of(stats.tiers, [](const TierStats& tier) {
           return tier.state.pinned_bytes == 0 && tier.backlog_bytes == 0;
         });
}

std::string Node::FileOf(size_t level, const std::string& name) const {
  return level == 0 ? memory_folder_ / name : disk_folder_ / absl::StrCat(level, "/", name);
}

NamespaceSpec PlainModel(const std::string& name, uint64_t chunk_bytes) {
  return {.name = name, .chunk_tokens = kChunkTokens, .groups = {{chunk_bytes}}};
}

std::vector<Key> Prompt(int conversation, size_t length) {
  std::vector<Key> keys;
  keys.reserve(length);
  for (size_t i = 0; i < length; ++i)
    keys.push_back(Key::Digest(absl::StrCat(conversation, "/", i)));
  return keys;
}

bool Pending::done() const {
  return result.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

absl::StatusOr<TransferResult> Pending::Wait() {
  if (result.wait_for(std::chrono::seconds(20)) != std::future_status::ready) {
    return absl::DeadlineExceededError("the transfer hangs");
  }
  return result.get();
}

Rank::Rank(Node& node, NamespaceSpec model, uint32_t rank, uint32_t ranks)
    : spec(std::move(model)),
      attachment(Must(node.cache->Attach({"test", "1", rank, ranks, spec.tenant}))),
      namespace_id(Must(node.cache->OpenNamespace(spec))),
      cache_(*node.cache),
      rank_(rank),
      ranks_(ranks),
      fence_(Must(Mapping::OfFile(Must(cache_.OpenFence(attachment, spec.tenant)).get(),
                                  FencePage::kSizeBytes))) {
  std::vector<LayoutSpec> layouts;
  uint64_t size_bytes = 0;
  for (uint32_t group = 0; group < spec.groups.size(); ++group) {
    const uint64_t piece_bytes = PieceBytes(group);
    group_offsets_.push_back(size_bytes);
    const PieceSpec layers{.offset_bytes = size_bytes,
                           .block_stride_bytes = piece_bytes,
                           .size_bytes = piece_bytes,
                           .part_offset_bytes = rank * piece_bytes,
                           .repeat = 2,
                           .repeat_stride_bytes = kBlocks * piece_bytes,
                           .part_stride_bytes = ranks * piece_bytes};
    layouts.push_back({.blocks_per_chunk = 2, .block_count = kBlocks, .pieces = {layers}});
    size_bytes += 2 * kBlocks * piece_bytes;
  }
  memory_ = std::make_shared<Mapping>(Must(Mapping::Anonymous(size_bytes)));
  const auto gated = std::make_shared<GatedMemory>(memory_, copies, node);
  mapping = gated;
  memory_id_ = Must(cache_.RegisterMemory(attachment, namespace_id, gated, layouts, spec.tenant));
}

// `number` counts a chunk's pieces by block and then by layer.
Bytes Rank::Piece(uint32_t group, uint32_t position, uint32_t number) const {
  const uint64_t index = number % 2 * kBlocks + BlockId(position, number / 2);
  return memory_->bytes().subspan(group_offsets_[group] + index * PieceBytes(group),
                                  PieceBytes(group));
}

// A chunk's bytes do not depend on how many ranks share them.
std::vector<std::byte> Rank::Expected(const Key& key, uint32_t group, uint32_t number,
                                      uint64_t variant) const {
  const uint64_t seed = StableHash({SpaceId::Digest(spec.name), key}) + group + (variant << 32);
  const std::vector<std::byte> layer = Noise(seed * 4 + number, PieceBytes(group) * ranks_);
  const auto first = layer.begin() + rank_ * PieceBytes(group);
  return {first, first + PieceBytes(group)};
}

void Rank::Compute(absl::Span<const Key> keys, uint32_t start, uint64_t variant) {
  for (uint32_t group = 0; group < spec.groups.size(); ++group) {
    for (uint32_t position = start; position < keys.size(); ++position) {
      for (uint32_t number = 0; number < 4; ++number) {
        Scatter(Expected(keys[position], group, number, variant), {Piece(group, position, number)});
      }
    }
  }
}

void Rank::Wipe() { std::memset(memory_->data(), 0, memory_->size()); }

bool Rank::Holds(absl::Span<const Key> keys, uint32_t position, uint32_t group,
                 uint64_t variant) const {
  for (uint32_t number = 0; number < 4; ++number) {
    const Bytes piece = Piece(group, position, number);
    const std::vector<std::byte> expected = Expected(keys[position], group, number, variant);
    if (std::memcmp(piece.data(), expected.data(), piece.size()) != 0) return false;
  }
  return true;
}

bool Rank::Untouched() const {
  return std::ranges::all_of(memory_->bytes(), [](std::byte byte) { return byte == std::byte{0}; });
}

TransferParams Rank::Transfer(uint32_t start, uint32_t end) {
  std::vector<int32_t> ids;
  for (uint32_t position = start; position < end; ++position) {
    ids.insert(ids.end(), {BlockId(position, 0), BlockId(position, 1)});
  }
  ++generation_;
  return {.attachment = attachment,
          .memory = memory_id_,
          .start = start,
          .blocks = std::vector(spec.groups.size(), ids),
          .fence_slot = static_cast<uint32_t>(generation_ % FencePage::kSlots),
          .fence_generation = generation_,
          .tenant = spec.tenant};
}

StoreParams Rank::StoreOf(absl::Span<const Key> keys, uint32_t start, std::string store_id) {
  return {Transfer(start, keys.size()), {keys.begin(), keys.end()}, ranks_, std::move(store_id)};
}

LoadParams Rank::LoadOf(const LookupResult& hit, uint32_t start) {
  return {.transfer = Transfer(start, hit.count), .lease = hit.lease.value()};
}

LookupParams Rank::LookupOf(absl::Span<const Key> keys, uint32_t start) const {
  return {.attachment = attachment,
          .namespace_id = namespace_id,
          .keys = {keys.begin(), keys.end()},
          .start = start,
          .readers = ranks_,
          .tenant = spec.tenant};
}

Pending Rank::Track(const TransferParams& transfer, TransferDone& done) {
  std::promise<absl::StatusOr<TransferResult>> promise;
  const uint32_t slot = transfer.fence_slot % FencePage::kSlots;
  Pending pending{promise.get_future(), &fence_.slot(slot), &fence_.progress(slot)};
  pending.fence->Begin(transfer.fence_generation);
  done = [promise = std::move(promise)](absl::StatusOr<TransferResult> result) mutable {
    promise.set_value(std::move(result));
  };
  return pending;
}

Pending Rank::Start(StoreParams params) {
  TransferDone done;
  Pending pending = Track(params.transfer, done);
  cache_.Store(std::move(params), std::move(done));
  return pending;
}

Pending Rank::Start(LoadParams params) {
  TransferDone done;
  Pending pending = Track(params.transfer, done);
  cache_.Load(std::move(params), std::move(done));
  return pending;
}

LookupResult Rank::Lookup(absl::Span<const Key> keys, uint32_t start) {
  return Must(cache_.Lookup(LookupOf(keys, start)));
}

uint32_t Rank::Store(absl::Span<const Key> keys, uint32_t start) {
  Compute(keys, start);
  return Start(StoreOf(keys, start)).Count();
}

uint32_t Rank::Restore(absl::Span<const Key> keys, uint32_t start) {
  const LookupResult hit = Lookup(keys, start);
  if (!hit.lease) return 0;
  Wipe();
  const uint32_t count = Start(LoadOf(hit, start)).Count();
  for (uint32_t group = 0; group < spec.groups.size(); ++group) {
    const uint32_t window = spec.groups[group].window_chunks;
    const uint32_t needed = window == 0 ? count : std::min(window, count);
    for (uint32_t position = start + count - needed; position < start + count; ++position) {
      EXPECT_TRUE(Holds(keys, position, group)) << "wrong bytes in chunk " << position;
    }
  }
  return count;
}

}  // namespace kvloft
