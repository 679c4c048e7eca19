// Where the free space of an arena may still hold the bytes of former chunks. It knows that by
// regions, of which there are at most 65,536. Not thread-safe.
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
    kUsed,
    kOwed,  // The scrub under way must erase it.
  };

  explicit DirtyRegions(uint64_t pages);

  // Never lowers a region's state.
  void Mark(PageRange range, State state);
  void OweAllUsed();
  bool Owes(PageRange range) const;
  bool owes_any() const { return owed_regions_ > 0; }
  // The next region that is owed, which then counts as clean. It may reach past the last page.
  std::optional<PageRange> TakeOwed();

 private:
  const uint64_t region_pages_;
  std::vector<State> regions_;
  size_t owed_regions_ = 0;
  size_t next_ = 0;
};

}  // namespace kvloft
