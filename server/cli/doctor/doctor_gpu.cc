#include "server/cli/doctor/doctor_gpu.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>
#include <random>

#include "absl/cleanup/cleanup.h"
#include "absl/functional/function_ref.h"
#include "common/clock.h"
#include "common/cuda_buffer.h"
#include "common/status.h"

namespace kvloft {
namespace {

constexpr int kRounds = 6;
constexpr uint32_t kBlocksPerChunk = 4;
constexpr uint64_t kBlockBytes = kTrialChunkBytes / kBlocksPerChunk;

// A layout of GPU memory. A block consists of `pieces` equal pieces. The memory holds the first
// piece of every block, then the second of every block, and so on.
struct Shape {
  const char* name;
  uint32_t pieces;

  uint64_t piece_bytes() const { return kBlockBytes / pieces; }
};
constexpr std::array kShapes = {Shape{"cross-layer", 1}, Shape{"per-layer", 32}};

class CopyTimer {
 public:
  absl::Status Time(absl::FunctionRef<absl::Status()> work) {
    const SteadyClock clock;
    const absl::Time start = clock.Now();
    absl::Status status = work();
    times_.push_back(clock.Now() - start);
    return status;
  }

  // The median leaves out the first round, which includes pinning the pool.
  double MedianRate(uint64_t size_bytes) {
    std::sort(times_.begin() + 1, times_.end());
    return size_bytes / absl::ToDoubleSeconds(times_[times_.size() / 2]);
  }

 private:
  std::vector<absl::Duration> times_;
};

absl::Status Complete(client::Transfer transfer, size_t chunks, absl::string_view what) {
  const absl::StatusOr<uint32_t> count = transfer.Wait();
  if (!count.ok()) return WithContext(what, count.status());
  if (*count == chunks) return absl::OkStatus();
  return absl::AbortedError(
      absl::StrCat(what, " moved ", *count, " of ", chunks, " chunks: ", transfer.reason()));
}

class Trial {
 public:
  // `host` must be pinned, and as large as `gpu`.
  Trial(const CudaDevice& device, CudaBuffer& gpu, Bytes host)
      : device_(device), gpu_(gpu), host_(host), blocks_(host.size() / kBlockBytes) {
    std::iota(blocks_.begin(), blocks_.end(), 0);
  }

  absl::StatusOr<Bandwidth> CopyDirectly() {
    CopyTimer to_gpu;
    CopyTimer from_gpu;
    for (int round = 0; round < kRounds; ++round) {
      KVLOFT_RETURN_IF_ERROR(to_gpu.Time([&] { return gpu_.Write(host_); }));
      KVLOFT_RETURN_IF_ERROR(from_gpu.Time([&] { return gpu_.Read(host_); }));
    }
    return Bandwidth{to_gpu.MedianRate(host_.size()), from_gpu.MedianRate(host_.size())};
  }

  absl::StatusOr<LayoutTrial> CopyThroughDaemon(const client::Client& client, const Shape& shape) {
    KVLOFT_ASSIGN_OR_RETURN(const client::Cache cache, client.Open("doctor", kTrialChunkBytes, 64));
    KVLOFT_ASSIGN_OR_RETURN(const client::Memory memory, Register(cache, shape));
    const absl::Cleanup unregister = [&] { memory.Unregister().IgnoreError(); };
    CopyTimer loads;
    CopyTimer stores;
    std::vector<Key> keys(host_.size() / kTrialChunkBytes);
    for (int round = 0; round < kRounds; ++round) {
      std::ranges::generate(keys, Key::Random);
      const uint64_t seed = random_();
      KVLOFT_RETURN_IF_ERROR(Scatter(shape, seed));
      KVLOFT_RETURN_IF_ERROR(stores.Time(
          [&] { return Complete(cache.Store(keys, memory, {blocks_}), keys.size(), "a store"); }));
      KVLOFT_RETURN_IF_ERROR(client.Drain());
      KVLOFT_RETURN_IF_ERROR(Scatter(shape, random_()));
      KVLOFT_ASSIGN_OR_RETURN(const client::Hit hit, cache.Lookup(keys));
      KVLOFT_RETURN_IF_ERROR(
          loads.Time([&] { return Complete(hit.Load(memory, {blocks_}), keys.size(), "a load"); }));
      KVLOFT_RETURN_IF_ERROR(Compare(shape, seed));
    }
    return LayoutTrial{shape.name, shape.piece_bytes(), kRounds * host_.size(),
                       Bandwidth{loads.MedianRate(host_.size()), stores.MedianRate(host_.size())}};
  }

 private:
  absl::StatusOr<client::Memory> Register(const client::Cache& cache, const Shape& shape) const {
    const client::Piece piece{.block_stride_bytes = shape.piece_bytes(),
                              .size_bytes = shape.piece_bytes(),
                              .repeat = shape.pieces,
                              .repeat_stride_bytes = host_.size() / shape.pieces,
                              .part_stride_bytes = shape.piece_bytes()};
    return cache.Register(
        {client::CudaRegion{gpu_.handle(), device_.uuid.bytes, 0, host_.size()}},
        {client::Layout{kBlocksPerChunk, static_cast<uint32_t>(blocks_.size()), {piece}}});
  }

  // Calls `visit` with each word of the host's copy of the GPU buffer, and with the value that
  // `seed` assigns to that position in the prompt. No two positions get the same value.
  template <typename Visit>
  void ForEachWord(const Shape& shape, uint64_t seed, Visit visit) const {
    for (const int32_t block : blocks_) {
      for (uint32_t piece = 0; piece < shape.pieces; ++piece) {
        std::byte* begin = &host_[(piece * blocks_.size() + block) * shape.piece_bytes()];
        for (uint64_t at = 0; at < shape.piece_bytes(); at += sizeof(uint64_t)) {
          visit(begin + at, seed += 0x9e3779b97f4a7c15);
        }
      }
    }
  }

  // Moves the prompt to other blocks, and fills them from `seed`.
  absl::Status Scatter(const Shape& shape, uint64_t seed) {
    std::ranges::shuffle(blocks_, random_);
    ForEachWord(shape, seed,
                [](std::byte* word, uint64_t value) { std::memcpy(word, &value, sizeof value); });
    return gpu_.Write(host_);
  }

  absl::Status Compare(const Shape& shape, uint64_t seed) const {
    KVLOFT_RETURN_IF_ERROR(gpu_.Read(host_));
    uint64_t wrong_words = 0;
    ForEachWord(shape, seed, [&](const std::byte* word, uint64_t value) {
      wrong_words += std::memcmp(word, &value, sizeof value) != 0;
    });
    if (wrong_words == 0) return absl::OkStatus();
    return absl::DataLossError(absl::StrCat(wrong_words, " 8-byte words came back wrong in the ",
                                            shape.name, " layout; do not use kvloft on this GPU"));
  }

  const CudaDevice& device_;
  CudaBuffer& gpu_;
  const Bytes host_;
  std::vector<int32_t> blocks_;  // The block ids, in the order of the prompt.
  std::mt19937_64 random_{std::random_device()()};
};

}  // namespace

absl::StatusOr<GpuTrial> TryGpu(const CudaDriver& driver, const CudaDevice& device,
                                const client::Client& client, uint64_t size_bytes) {
  KVLOFT_ASSIGN_OR_RETURN(const auto gpu, CudaBuffer::Allocate(driver, device, size_bytes));
  KVLOFT_ASSIGN_OR_RETURN(const Mapping host, Mapping::Anonymous(size_bytes));
  KVLOFT_RETURN_IF_ERROR(
      driver.Check(driver.mem_host_register(host.data(), host.size(), 0), "cuMemHostRegister"));
  const absl::Cleanup unpin = [&] { driver.mem_host_unregister(host.data()); };

  Trial trial(device, *gpu, host.bytes());
  GpuTrial result;
  KVLOFT_ASSIGN_OR_RETURN(result.pinned_copy, trial.CopyDirectly());
  for (const Shape& shape : kShapes) {
    KVLOFT_ASSIGN_OR_RETURN(result.layouts.emplace_back(), trial.CopyThroughDaemon(client, shape));
  }
  return result;
}

}  // namespace kvloft
