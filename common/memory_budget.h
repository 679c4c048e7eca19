// Accounts for the memory that grows with the load, so that the daemon stays within its memory
// limit. Any thread may call it, and no call blocks. docs/internals/resource-limits.md has the
// figures.
//
// Indexes and histories never shrink, so each use has a share of the limit that the others cannot
// take:
//
// - Buffers live for a call or a lease. They have a guaranteed share, and may borrow the unused
//   part of the indexes' share.
// - Indexes say where each chunk of a tier is. A part of their share is reserved for small indexes,
//   or the index of a large drive would leave nothing to a pool that starts empty.
// - Histories are what the policies remember of past requests and evicted chunks.
// - Namespaces are the specifications that clients have opened. Their table enforces their share.
//
// The indexes of chunks that are stored already may exceed their share, because the alternative is
// to lose the chunks. The other shares do not shrink for that.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

namespace kvloft {

class MemoryBudget {
 public:
  struct Release {
    uint64_t size_bytes;
    void operator()(std::atomic<uint64_t>* used_bytes) const { *used_bytes -= size_bytes; }
  };
  // Its bytes count as used until it is destroyed. It must not outlive the budget.
  using Claim = std::unique_ptr<std::atomic<uint64_t>, Release>;

  // The kernel limits the process as a whole, so there is one budget for all of its parts. It has
  // no limit until `kvloft serve` sets one.
  static MemoryBudget& OfProcess();

  void SetLimit(uint64_t limit_bytes) { limit_bytes_ = limit_bytes; }
  uint64_t limit_bytes() const { return limit_bytes_; }

  // The largest buffer that would fit if there were no other.
  uint64_t largest_buffer_bytes() const;
  // Returns null if the buffer does not fit at the moment.
  Claim TakeForBuffer(uint64_t size_bytes);

  uint64_t index_bytes() const { return index_bytes_ + small_index_bytes_; }
  // By how much the indexes exceed their share.
  uint64_t index_excess_bytes() const;
  // Whether an index that has `held_bytes` may grow by `more_bytes`. An empty one always may.
  bool IndexMayGrow(uint64_t held_bytes, uint64_t more_bytes) const;
  // Charges that growth, also where IndexMayGrow would refuse it.
  Claim GrowIndex(uint64_t held_bytes, uint64_t more_bytes);
  // Charges a part of an index whose size this daemon does not control. It never fails.
  Claim TakeForIndex(uint64_t size_bytes);

  // Adds `more_bytes` to the claim of one history, which starts as null. Returns false if the
  // history must make do with the memory that it has.
  bool TryGrowHistory(Claim& claim, uint64_t more_bytes);

  // The limit for a FairLimiter of the bytes in open namespaces.
  uint64_t namespace_bytes_per_tenant() const;

  // Returns the bound for a table that has up to `most` entries where memory is plentiful. Under a
  // small limit the bound is lower in proportion, but it still holds the longest chain.
  uint64_t ScaledBound(uint64_t most) const;

 private:
  bool FitsIndexShare(uint64_t more_bytes) const;
  bool FitsSmallIndexShare(uint64_t held_bytes, uint64_t more_bytes) const;

  std::atomic<uint64_t> limit_bytes_ = UINT64_MAX;
  std::atomic<uint64_t> buffer_bytes_ = 0;
  std::atomic<uint64_t> index_bytes_ = 0;
  std::atomic<uint64_t> small_index_bytes_ = 0;
  std::atomic<uint64_t> history_bytes_ = 0;
};

}  // namespace kvloft
