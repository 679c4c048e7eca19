// A real cache over a real pool and real disk tiers, with a clock, devices and engine memory that a
// test can hold up or break.
#pragma once

#include <atomic>
#include <future>
#include <memory>
#include <vector>

#include "common/fence.h"
#include "common/mutex.h"
#include "server/cache/cache.h"
#include "server/tiers/disk/device.h"
#include "server/tiers/pool/pool.h"
#include "tests/support/testing.h"

namespace kvloft {

inline constexpr uint64_t kChunkBytes = 8192;
inline constexpr uint32_t kChunkTokens = 16;

class FakeClock final : public Clock {
 public:
  absl::Time Now() const override { return absl::FromUnixMillis(now_ms_); }
  void Advance(absl::Duration step) { now_ms_ += absl::ToInt64Milliseconds(step); }

 private:
  std::atomic<int64_t> now_ms_ = 0;
};

// Lets work through, holds it back, or fails it.
class Gate {
 public:
  // `work` is told whether to fail.
  void Pass(absl::AnyInvocable<void(bool)> work);
  void Close();
  void Open();
  // Lets one through, counted from the first that is held.
  void Release(size_t index);
  size_t held() const;

  std::atomic<bool> failing = false;
  std::atomic<int> arrivals = 0;

 private:
  mutable Mutex mutex_;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<absl::AnyInvocable<void(bool)>> held_ ABSL_GUARDED_BY(mutex_);
};

struct DiskGates {
  Gate reads;
  Gate writes;
};

class Node {
 public:
  // Sizes are in chunks of kChunkBytes.
  explicit Node(uint64_t pool_chunks, std::vector<uint64_t> disk_chunks = {},
                Policy policy = Policy::kAdaptive);
  ~Node();

  // Every Rank must be gone or unused afterwards.
  void Stop();
  void Start();
  void Restart() { Stop(), Start(); }
  void RestartWithEmptyPool();
  void Drain();

  Pool& pool() const { return *pool_; }
  CacheStats Stats() const { return cache->Stats(); }
  TierStats TierAt(size_t level) const { return Stats().tiers[level]; }
  // No lease, transfer or pin is left.
  bool Quiet() const;
  std::string FileOf(size_t level, const std::string& name) const;

  uint64_t pool_chunks;
  std::vector<uint64_t> disk_chunks;
  Policy policy;
  CacheOptions options{.access_log_timeout = absl::Minutes(5)};
  std::vector<DiskGates> gates;
  FakeClock clock;
  ThreadPool workers{"test", 2};
  ThreadPool* checkers = nullptr;  // Of the ranks that are made from now on.
  Tier* last_tier = nullptr;       // Follows the disk tiers from the next start on.
  // The ranks that are made from now on write to each piece of a load as soon as it has arrived.
  bool engines_overwrite_loads = false;
  std::unique_ptr<Cache> cache;

 private:
  TempFolder memory_folder_{"/dev/shm"};
  TempFolder disk_folder_;
  std::unique_ptr<Pool> pool_;
  std::vector<std::unique_ptr<Tier>> tiers_;
};

inline uint64_t MissedChunks(const Node& node, const std::string& reason) {
  return node.Stats().missed_tokens.at(reason) / kChunkTokens;
}

NamespaceSpec PlainModel(const std::string& name = "model", uint64_t chunk_bytes = kChunkBytes);

// The first `length` keys of a conversation.
std::vector<Key> Prompt(int conversation, size_t length);

// A transfer under way.
struct Pending {
  bool done() const;
  absl::StatusOr<TransferResult> Wait();
  uint32_t Count() { return Must(Wait()).count; }

  std::future<absl::StatusOr<TransferResult>> result;
  FenceSlot* fence = nullptr;
  const LoadProgress* progress = nullptr;
};

// One rank of an engine. A chunk is two blocks, a block is two layers, and each layer is split
// between the ranks. In the rank's memory the layers lie apart and the blocks are scattered.
class Rank {
 public:
  static constexpr uint32_t kMaxChunks = 128;

  explicit Rank(Node& node, NamespaceSpec model = PlainModel(), uint32_t rank = 0,
                uint32_t ranks = 1);

  // Computes the chunks from `start` on. Another `variant` gives other bytes for the same keys.
  void Compute(absl::Span<const Key> keys, uint32_t start = 0, uint64_t variant = 0);
  void Wipe();
  bool Holds(absl::Span<const Key> keys, uint32_t position, uint32_t group = 0,
             uint64_t variant = 0) const;
  bool Untouched() const;

  StoreParams StoreOf(absl::Span<const Key> keys, uint32_t start = 0, std::string store_id = "");
  LoadParams LoadOf(const LookupResult& hit, uint32_t start = 0);
  LookupParams LookupOf(absl::Span<const Key> keys, uint32_t start = 0) const;
  Pending Start(StoreParams params);
  Pending Start(LoadParams params);
  LookupResult Lookup(absl::Span<const Key> keys, uint32_t start = 0);

  // Compute and store. Returns how many chunks were taken.
  uint32_t Store(absl::Span<const Key> keys, uint32_t start = 0);
  // Look up and load, and check every byte. Returns how many chunks arrived.
  uint32_t Restore(absl::Span<const Key> keys, uint32_t start = 0);

  const NamespaceSpec spec;
  const AttachmentId attachment;
  const NamespaceId namespace_id;
  const std::shared_ptr<Gate> copies = std::make_shared<Gate>();
  std::weak_ptr<EngineMemory> mapping;

 private:
  TransferParams Transfer(uint32_t start, uint32_t end);
  Pending Track(const TransferParams& transfer, TransferDone& done);
  uint64_t PieceBytes(uint32_t group) const { return spec.groups[group].chunk_bytes / 4 / ranks_; }
  Bytes Piece(uint32_t group, uint32_t position, uint32_t number) const;
  std::vector<std::byte> Expected(const Key& key, uint32_t group, uint32_t number,
                                  uint64_t variant) const;

  Cache& cache_;
  const uint32_t rank_;
  const uint32_t ranks_;
  const FencePage fence_;
  std::vector<uint64_t> group_offsets_;
  std::shared_ptr<Mapping> memory_;
  MemoryId memory_id_{};
  uint64_t generation_ = 0;
};

}  // namespace kvloft
