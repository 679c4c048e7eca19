// The order in which a thread may take locks, outermost first. A thread that holds a lock may take
// only locks of a later rank, so no two threads can wait for each other. Debug and sanitizer builds
// check this at every acquisition (common/mutex.h), and other builds pay nothing for it.
//
// A mutex needs a rank only if another lock is ever taken while it is held.
#pragma once

#include <cstdint>

namespace kvloft {

enum class LockRank : uint8_t {
  // The default: no other lock is taken while one of these is held.
  kLeaf,
};

}  // namespace kvloft
