// Prints the benchmark's rows on copy descriptors as JSON. docs/performance.md has the method.
#include <dlfcn.h>

#include <algorithm>
#include <csignal>
#include <ctime>
#include <filesystem>
#include <iostream>
#include <numeric>
#include <random>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/cuda_buffer.h"
#include "server/arena/arena.h"
#include "server/transfer/cuda/copy_plan.h"
#include "server/transfer/cuda/pinned_pool.h"
#include "server/transfer/layout.h"
#include "tests/cuda/descriptors/llama.h"
#include "tests/cuda/stand_in/controls.h"
#include "tests/support/chunks.h"
#include "tests/support/daemon_process.h"
#include "workload/stopwatch.h"

namespace kvloft {
namespace {

using llama::Engine;
using llama::Order;

constexpr uint32_t kPrefixChunks = 32768 / llama::kChunkTokens;
constexpr uint32_t kPrefixBlocks = kPrefixChunks * llama::kBlocksPerChunk;
constexpr uint32_t kEngineBlocks = 2 * kPrefixBlocks;
// The prefix repeats these, or the pool would take 10 GiB. They fill whole slabs, so copies are cut
// as often as in such a pool.
constexpr uint32_t kHeldChunks = 16;
static_assert(kHeldChunks * llama::kChunkBytes % PinnedPool::kSlabBytes == 0);
constexpr uint32_t kLoads = 8;
constexpr uint32_t kTimings = 16;

using Series = std::vector<double>;

// Ending by an exception removes the daemon's pool.
volatile std::sig_atomic_t interrupted = 0;

std::string Row(const std::string& name, const std::string& which, const std::string& unit,
                const Series& series, const std::string& more_fields) {
  return absl::StrFormat(R"({"name": "%s", "case": "%s", "unit": "%s", "ours": [%s], %s})", name,
                         which, unit, absl::StrJoin(series, ", "), more_fields);
}

std::vector<int32_t> ScatteredPrefix(uint32_t seed) {
  std::vector<int32_t> blocks(kEngineBlocks);
  std::iota(blocks.begin(), blocks.end(), 0);
  std::ranges::shuffle(blocks, std::mt19937(seed));
  blocks.resize(kPrefixBlocks);
  return blocks;
}

// For this process and those that it starts.
stand_in::Controls& LoadStandIn() {
  static const UniqueFd file = Must(CreateSealedMemory("controls", sizeof(stand_in::Controls)));
  static const Mapping mapping = Must(Mapping::OfFile(file.get(), sizeof(stand_in::Controls)));
  const std::filesystem::path bin = std::filesystem::read_symlink("/proc/self/exe").parent_path();
  setenv(stand_in::kControlsVariable, absl::StrCat("/proc/", getpid(), "/fd/", file.get()).c_str(),
         1);
  setenv("KVLOFT_BIN_DIR", bin.c_str(), 1);
  setenv("LD_LIBRARY_PATH", (bin / "cuda-stand-in").c_str(), 1);
  unsetenv("CUDA_VISIBLE_DEVICES");
  if (dlopen((bin / "cuda-stand-in/libcuda.so.1").c_str(), RTLD_NOW) == nullptr) {
    throw std::runtime_error(dlerror());
  }
  return *reinterpret_cast<stand_in::Controls*>(mapping.data());
}

// Loads the prefix through a real daemon, and counts at the driver.
class CountedLoads {
 public:
  struct Result {
    Series descriptor_bytes;
    Series cpu_per_descriptor;
    Series cpu_per_gb;
  };

  CountedLoads() {
    controls_.settings.dry = true;
    if (clock_getcpuclockid(daemon_.pid(), &daemon_clock_) != 0) {
      throw std::runtime_error("cannot read the daemon's CPU time");
    }
    const client::HostBuffer buffer = Must(cache_.CreateHostBuffer(1));
    for (uint32_t i = 0; i < kPrefixChunks; ++i) {
      keys_.push_back(Key::Digest(absl::StrCat(i % kHeldChunks)));
    }
    const auto held = absl::MakeSpan(keys_).first(kHeldChunks);
    Must(cache_.Store(held, buffer, {std::vector<int32_t>(kHeldChunks)}).Wait());
  }

  Result Run(const Engine& engine) {
    std::vector<std::unique_ptr<CudaBuffer>> tensors;
    std::vector<client::Region> regions;
    while (tensors.size() < engine.tensors()) {
      tensors.push_back(Must(CudaBuffer::Allocate(cuda_, cuda_.devices[0], engine.tensor_bytes())));
      regions.emplace_back(client::CudaRegion{tensors.back()->handle(), cuda_.devices[0].uuid.bytes,
                                              0, engine.tensor_bytes()});
    }
    Result result;
    for (uint32_t load = 0; load < kLoads; ++load) {
      if (interrupted != 0) throw std::runtime_error("interrupted");
      const auto memory = Must(cache_.Register(regions, {engine.LayoutOf(load % engine.ranks)}));
      if (!Eventually([&] { return controls_.counts.pinned_bytes == kPoolBytes; })) {
        throw std::runtime_error("the daemon did not pin its pool:\n" + daemon_.Log());
      }
      Load(memory, ScatteredPrefix(load), kPrefixChunks * llama::kChunkBytes / engine.ranks,
           result);
      memory.Unregister().IgnoreError();
    }
    return result;
  }

 private:
  static constexpr int64_t kPoolBytes = kHeldChunks * llama::kChunkBytes;

  void Load(const client::Memory& memory, const std::vector<int32_t>& blocks, int64_t size_bytes,
            Result& result) {
    const stand_in::Counts& counts = controls_.counts;
    const client::Hit hit = Must(cache_.Lookup(keys_));
    const int64_t descriptors_before = counts.descriptors();
    const int64_t bytes_before = counts.copied_bytes;
    const absl::Duration began = CpuTime(daemon_clock_);
    const uint32_t arrived = Must(hit.Load(memory, {blocks}).Wait());
    const double cpu_seconds = absl::ToDoubleSeconds(CpuTime(daemon_clock_) - began);
    if (arrived != kPrefixChunks || counts.copied_bytes - bytes_before != size_bytes) {
      throw std::runtime_error("the driver was not asked for the prefix:\n" + daemon_.Log());
    }
    const double descriptors = counts.descriptors() - descriptors_before;
    result.descriptor_bytes.push_back(size_bytes / descriptors);
    result.cpu_per_descriptor.push_back(cpu_seconds / descriptors);
    result.cpu_per_gb.push_back(cpu_seconds / size_bytes * 1e9);
  }

  stand_in::Controls& controls_ = LoadStandIn();
  const CudaDriver& cuda_ = *Must(CudaDriver::Load());
  const DaemonProcess daemon_{{.memory = absl::StrCat(kPoolBytes)}};
  const client::Client client_ =
      Must(client::Client::Connect(daemon_.address(), {.timeout = absl::Minutes(1)}));
  const client::Cache cache_ = Must(client_.Open("llama", llama::kChunkBytes, llama::kChunkTokens));
  clockid_t daemon_clock_{};
  std::vector<Key> keys_;
};

Layout DaemonsLayoutOf(const Engine& engine, uint32_t rank) {
  LayoutSpec spec{llama::kBlocksPerChunk, engine.blocks};
  for (const client::Piece& piece : engine.LayoutOf(rank).pieces) {
    spec.pieces.push_back({piece.region, piece.offset_bytes, piece.block_stride_bytes,
                           piece.size_bytes, piece.part_offset_bytes});
  }
  return Must(Layout::Create(spec, llama::kChunkBytes,
                             std::vector<uint64_t>(engine.tensors(), engine.tensor_bytes())));
}

// From block ids to descriptors, in batches of the daemon's size, over a pool that is never
// touched.
double SecondsToPlan(const Engine& engine, uint32_t round) {
  auto* const pool = reinterpret_cast<std::byte*>(uintptr_t{1} << 40);
  const auto stretch_at = [pool](const std::byte* host) {
    return HostStretch{host - (host - pool) % PinnedPool::kSlabBytes, PinnedPool::kSlabBytes, true};
  };
  std::vector<DeviceRegion> regions;
  for (uint64_t begin = 0; regions.size() < engine.tensors(); begin += engine.tensor_bytes()) {
    regions.push_back({begin, {begin + engine.tensor_bytes()}});
  }
  const Layout layout = DaemonsLayoutOf(engine, round % engine.ranks);
  const std::vector<int32_t> blocks = ScatteredPrefix(round);
  const uint64_t batch_chunks = 16 * kMiB * engine.ranks / llama::kChunkBytes + 1;
  size_t descriptors = 0;
  const absl::Duration began = CpuTime();
  for (uint32_t chunk = 0; chunk < kPrefixChunks;) {
    std::vector<CopyRange> ranges;
    for (uint64_t i = 0; i < batch_chunks && chunk < kPrefixChunks; ++i, ++chunk) {
      layout.PlanRows(Direction::kToEngine,
                      {&blocks[chunk * llama::kBlocksPerChunk], llama::kBlocksPerChunk},
                      {Bytes(pool + chunk * llama::kChunkBytes, llama::kChunkBytes)}, ranges);
    }
    const CopyPlan plan =
        PlanCopies(regions, ranges, stretch_at, {.batches = true, .max_pitch_bytes = INT32_MAX});
    descriptors += plan.batched.size() + plan.strided.size();
  }
  if (descriptors < kPrefixChunks) throw std::runtime_error("the plan is short of the prefix");
  return absl::ToDoubleSeconds(CpuTime() - began);
}

// The calls that a store and a load of the prefix make on a full pool's arena, all under its lock.
void AddPoolLockRows(std::vector<std::string>& rows) {
  Arena arena(4 * kPrefixChunks * PagesFor(llama::kChunkBytes), {}, [](uint32_t) {});
  Series stores;
  Series loads;
  for (uint32_t round = 0; round < 4 + kTimings; ++round) {
    std::vector<ChunkInfo> chunks;
    std::vector<ChunkId> chain;
    chain.reserve(kPrefixChunks);
    for (uint32_t i = 0; i < kPrefixChunks; ++i) {
      chain.push_back(
          chunks.emplace_back(TestChunk(round * kPrefixChunks + i, llama::kChunkBytes, i)).id);
    }
    const absl::Duration began = CpuTime();
    for (const ChunkInfo& chunk : chunks) arena.Publish(arena.Allocate(chunk));
    arena.Touch(chain, {});
    const absl::Duration stored = CpuTime();
    arena.RecordLoad(arena.TryPinAll(chain), 1);
    if (round < 4) continue;
    loads.push_back(absl::ToDoubleSeconds(CpuTime() - stored));
    stores.push_back(absl::ToDoubleSeconds(stored - began));
  }
  rows.push_back(Row("pool's lock held", "32k-token store", "s", stores, R"("note": "")"));
  rows.push_back(Row("pool's lock held", "32k-token load, each rank", "s", loads, R"("note": "")"));
}

std::vector<std::string> MeasureRows() {
  const std::vector<std::pair<std::string, Engine>> cases = {
      {"1 rank, cross-layer", {Order::kBLHNC, 1, kEngineBlocks}},
      {"1 rank, per-layer", {Order::kLBHNC, 1, kEngineBlocks}},
      {"8 ranks, cross-layer BHLNC", {Order::kBHLNC, 8, kEngineBlocks}},
      {"8 ranks, cross-layer BLHNC", {Order::kBLHNC, 8, kEngineBlocks}},
      {"8 ranks, per-layer", {Order::kLBHNC, 8, kEngineBlocks}},
      {"1 rank, an allocation a layer", {Order::kLayersApart, 1, kEngineBlocks}},
      {"8 ranks, an allocation a layer", {Order::kLayersApart, 8, kEngineBlocks}}};
  const std::string on_stand_in = R"("note": "stand-in driver")";
  std::vector<std::string> rows;
  CountedLoads loads;
  for (const auto& [which, engine] : cases) {
    const CountedLoads::Result result = loads.Run(engine);
    Series plans;
    while (plans.size() < kTimings) plans.push_back(SecondsToPlan(engine, plans.size()));
    rows.push_back(Row("copy descriptor size", which, "B", result.descriptor_bytes,
                       R"("at_least": 262144, )" + on_stand_in));
    rows.push_back(Row("copy planning", which, "s", plans, R"("at_most": 0.002)"));
    if (engine.ranks == 1 || engine.order == Order::kBHLNC || engine.order == Order::kBLHNC)
      continue;
    rows.push_back(Row("CPU per descriptor", which, "s", result.cpu_per_descriptor, on_stand_in));
    rows.push_back(Row("CPU of a GPU load", which, "s/GB", result.cpu_per_gb, on_stand_in));
  }
  AddPoolLockRows(rows);
  return rows;
}

}  // namespace
}  // namespace kvloft

int main() {
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    std::signal(number, [](int) { kvloft::interrupted = 1; });
  }
  try {
    const std::vector<std::string> rows = kvloft::MeasureRows();
    std::cout << "[" << absl::StrJoin(rows, ", ") << "]\n";
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "kvloft-descriptors: " << error.what() << "\n";
    return 1;
  }
}
