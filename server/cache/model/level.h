// How the cache numbers its storage: level 0 is the pool, and the secondary tiers follow in their
// configured order.
#pragma once

#include <cstdint>

namespace kvloft {

using Level = uint32_t;
inline constexpr Level kPoolLevel = 0;

}  // namespace kvloft
