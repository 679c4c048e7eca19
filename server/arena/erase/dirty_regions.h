// Tracks where an arena's free space may still hold the bytes of former chunks. To bound its
// memory, it divides the arena into at most 65,536 equal regions with one state each. Not
// thread-safe.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "server/arena/free_space.h"

namespace kvloft {

class DirtyRegions {
 public:
  enum class State : uint8_t {
    kClean,
    kUsed,       // Its free pages may hold old bytes.
    kMustErase,  // The Eraser has yet to zero its free pages.
  };

  explicit DirtyRegions(uint64_t pages);

  // Never lowers a region's state.
  void Mark(PageRange range, State state);
  void MarkUsedForErase();
  bool MustErase(PageRange range) const;
  bool any_to_erase() const { return regions_to_erase_ > 0; }
  // Returns the next kMustErase region, which then counts as clean. It may reach past the arena's
  // last page.
  std::optional<PageRange> TakeNextToErase();

 private:
  const uint64_t region_pages_;
  std::vector<State> regions_;
  size_t regions_to_erase_ = 0;
  size_t next_ = 0;
};

}  // namespace kvloft
