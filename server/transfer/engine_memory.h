// One rank's KV memory, mapped into the daemon. Any thread may call it.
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

class ThreadPool;

enum class Direction { kToEngine, kFromEngine };

// How many may work at once on one copy that the CPU makes.
enum class CopyThreads { kOne, kAll };

// Bytes to copy between a region and the daemon's memory. Layouts have checked the bounds.
struct CopyRange {
  uint32_t region;
  uint64_t region_offset_bytes;
  // Nearly always inside the pool. When leases fill the pool, a load passes through ordinary
  // pageable memory instead.
  std::byte* host;
  uint64_t size_bytes;  // Of one row.
  // Several only for memory that copies_by_dma(). They never overlap.
  uint64_t rows = 1;
  uint64_t region_pitch_bytes = 0;
  uint64_t host_pitch_bytes = 0;
  // Each row lies in the next region, at the same offset, so the regions' pitch is 0.
  bool across_regions = false;
};

// How many of `rows` rows lie whole within `room_bytes` from the start of the first.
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

  // May run on any thread, also inside a Done and on an RPC thread, and never blocks: the mapping
  // is closed elsewhere. No copy is under way by then.
  virtual ~EngineMemory() = default;

  // Sets the callback that runs, on any thread, once this object is gone and its mapping is closed.
  // Call it at most once.
  void OnUnmapped(Unmapped callback) { on_unmapped_ = std::move(callback); }

  // For `kvloft status`: "host", "cuda-ipc", "cuda-vmm", or "staged" with the client's reason.
  virtual absl::string_view copy_path() const = 0;
  virtual absl::string_view copy_path_reason() const { return ""; }
  // Whether each range and each Copy costs so much more than its bytes that both should be large.
  virtual bool copies_by_dma() const { return false; }
  // The socket on which the chunks of a store should lie, if this rank is the first of `slices`.
  virtual std::optional<uint32_t> SocketForStore(uint32_t /*slices*/) const { return std::nullopt; }
  // Its device's own threads for the checksums of what it stores, or null. They outlast the cache.
  virtual ThreadPool* checkers() const { return nullptr; }
  // How many bytes to hand to one Copy, and how many Copy calls of one transfer to keep under way.
  virtual uint64_t batch_bytes() const = 0;
  virtual int batches_in_flight() const = 0;
  // Checked against the real size of each mapping.
  virtual absl::Span<const uint64_t> region_sizes() const = 0;

  // Only queues the work, so it may be called under a lock. `done` runs on another thread with no
  // lock held, once no byte will move any more, whether or not the copy succeeded.
  virtual void Copy(Direction direction, std::vector<CopyRange> ranges, Done done) = 0;
  // A Copy. If the CPU makes it, `show` sees all the bytes on their way, in order and on one thread
  // at a time, and else none of them.
  virtual void CopyAndShow(
      Direction direction, std::vector<CopyRange> ranges,
      // NOLINTNEXTLINE(performance-unnecessary-value-param): overrides keep it.
      Show /*show*/, Done done) {
    Copy(direction, std::move(ranges), std::move(done));
  }
  // A Copy to the engine of bytes that are in this thread's cache. If the CPU makes it, its first
  // step is returned. The caller must run that once it holds no lock, and `done` may run within it.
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
