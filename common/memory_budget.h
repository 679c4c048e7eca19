// The memory that the indexes of the tiers and the buffers of chunks may take together. Any thread
// may call it, and no call waits.
//
// An index never shrinks, so the indexes must leave a part to the buffers. The buffers may use all
// that the indexes have not taken yet.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

namespace kvloft {

class MemoryBudget {
 public:
  struct GiveBack {
    uint64_t size_bytes;
    bool of_index;
    void operator()(MemoryBudget* budget) const;
  };
  // Counts as used for as long as it exists.
  using Claim = std::unique_ptr<MemoryBudget, GiveBack>;

  // The kernel limits the process as a whole, so there is one budget for all of its parts. It has
  // no limit until `kvloft serve` sets one.
  static MemoryBudget& OfProcess();

  void SetLimit(uint64_t limit_bytes) { limit_bytes_ = limit_bytes; }
  uint64_t limit_bytes() const { return limit_bytes_; }
  uint64_t index_bytes() const { return index_bytes_; }
  // The largest buffer that would fit if there were no other.
  uint64_t largest_buffer_bytes() const;

  // Null if there is no room at the moment.
  Claim TakeForBuffer(uint64_t size_bytes);

  // Whether an index that has `held_bytes` may grow by `more_bytes`.
  bool IndexMayGrow(uint64_t held_bytes, uint64_t more_bytes) const;
  // It never fails, because an index must at least hold what its tier had at start-up.
  Claim TakeForIndex(uint64_t size_bytes);

  // For the bound of a table that has up to `most` entries where memory is plentiful: a bound that
  // is smaller in proportion to a small budget, but still has room for the longest chain.
  uint64_t ScaledBound(uint64_t most) const;

 private:
  std::atomic<uint64_t> limit_bytes_ = UINT64_MAX;
  std::atomic<uint64_t> used_bytes_ = 0;
  std::atomic<uint64_t> index_bytes_ = 0;  // A part of the used bytes.
};

}  // namespace kvloft
