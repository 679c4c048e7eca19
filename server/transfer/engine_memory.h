// One rank's KV memory, mapped into the daemon. Any thread may call it.
//
// A Layout (layout.h) turns block ids into CopyRanges, and an EngineMemory copies them: with the
// CPU for shared memory (host_memory.h), or by DMA for a GPU (cuda/cuda_ipc.h).
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace kvloft {

class Layout;
class ThreadPool;

enum class Direction { kToEngine, kFromEngine };

// How many threads may work at once on one CPU copy.
enum class CopyThreads { kOne, kAll };

// Bytes to copy between one of the engine's regions and the daemon's memory. The Layout that
// produced the range has checked its bounds.
struct CopyRange {
  uint32_t region;
  uint64_t region_offset_bytes;
  // This nearly always points into the pool. When leases fill the pool, a load passes through
  // ordinary pageable memory instead.
  std::byte* host;
  uint64_t size_bytes;  // The size of one row.
  // A range has several rows only for memory that copies_by_dma(). Rows never overlap.
  uint64_t rows = 1;
  uint64_t region_pitch_bytes = 0;
  uint64_t host_pitch_bytes = 0;
  // If set, each row lies in the next region at the same offset, and `region_pitch_bytes` is 0.
  bool across_regions = false;
};

// Returns how many of `rows` rows fit entirely within `available_bytes` from the start of the
// first.
constexpr uint64_t RowsWithin(uint64_t available_bytes, uint64_t rows, uint64_t row_bytes,
                              uint64_t pitch_bytes) {
  if (available_bytes < row_bytes) return 0;
  if (available_bytes - row_bytes >= (rows - 1) * pitch_bytes) return rows;
  return (available_bytes - row_bytes) / pitch_bytes + 1;
}

class EngineMemory {
 public:
  using Done = absl::AnyInvocable<void(absl::Status)>;
  using Unmapped = absl::AnyInvocable<void()>;
  using Step = absl::AnyInvocable<void()>;
  using Show = absl::AnyInvocable<void(absl::Span<const std::byte>)>;

  // The destructor may run on any thread, including an RPC thread or inside a Done callback. It
  // never blocks, because another thread closes the mapping. No copy is in flight by then.
  virtual ~EngineMemory() = default;

  // Sets the callback that runs, on any thread, once this object is gone and its mapping is closed.
  // Call it at most once.
  void OnUnmapped(Unmapped callback) { on_unmapped_ = std::move(callback); }

  // It is called once, before any copy, with the layouts that will be copied. For a GPU it blocks
  // while it times the ways to copy them, and an error means that the memory must be refused.
  virtual absl::Status Prepare(const std::vector<Layout>& /*layouts*/) { return absl::OkStatus(); }
  // After Prepare: RegisterMemoryResponse.slow_copy_bytes_per_second, which kvloft.proto explains.
  virtual double slow_copy_bytes_per_second() const { return 0; }

  // `kvloft status` shows these: "host", "cuda-ipc", "cuda-vmm", or "staged" with the client's
  // reason.
  virtual absl::string_view copy_path() const = 0;
  virtual absl::string_view copy_path_reason() const { return ""; }
  // Returns whether each range and each Copy has such a high fixed cost that both should be large.
  virtual bool copies_by_dma() const { return false; }
  // Returns the CPU socket on which a store's chunks belong, if this rank is the first of `slices`.
  virtual std::optional<uint32_t> SocketForStore(uint32_t /*slices*/) const { return std::nullopt; }
  // Returns the device's own threads for checksumming what it stores, or null. They outlive the
  // cache.
  virtual ThreadPool* checkers() const { return nullptr; }
  // These say how many bytes to pass to one Copy, and how many Copy calls a transfer should have in
  // flight.
  virtual uint64_t batch_bytes() const = 0;
  virtual int batches_in_flight() const = 0;
  // The sizes have been checked against the real size of each mapping.
  virtual absl::Span<const uint64_t> region_sizes() const = 0;

  // It only queues the work, so it may be called under a lock. `done` runs on another thread with
  // no lock held, once no more bytes will move, whether or not the copy succeeded.
  virtual void Copy(Direction direction, std::vector<CopyRange> ranges, Done done) = 0;
  // Works like Copy. For a CPU copy, `show` also sees all the bytes as they pass, in order and on
  // one thread at a time, so the caller can checksum them. For a DMA copy it is never called.
  virtual void CopyAndShow(
      Direction direction, std::vector<CopyRange> ranges,
      // NOLINTNEXTLINE(performance-unnecessary-value-param): overrides keep it.
      Show /*show*/, Done done) {
    Copy(direction, std::move(ranges), std::move(done));
  }
  // Copies to the engine bytes that are still in this thread's CPU cache. For a CPU copy it returns
  // the first step, which the caller must run once it holds no lock, and `done` may run within that
  // step. For a DMA copy it returns null.
  [[nodiscard]] virtual Step CopyFromThisThread(std::vector<CopyRange> ranges,
                                                CopyThreads /*threads*/, Done done) {
    Copy(Direction::kToEngine, std::move(ranges), std::move(done));
    return nullptr;
  }

 protected:
  // Returns the callback of OnUnmapped, or one that does nothing. A subclass takes it in its
  // destructor and runs it after closing the mapping.
  Unmapped TakeOnUnmapped() {
    return on_unmapped_ ? std::move(on_unmapped_) : Unmapped([] {});
  }

 private:
  Unmapped on_unmapped_;
};

}  // namespace kvloft
