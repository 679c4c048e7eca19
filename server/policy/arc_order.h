// Megiddo and Modha's adaptive replacement cache, for chunks of any size. It keeps what one request
// has used apart from what several have, and moves the border towards the side whose evicted chunks
// come back.
#pragma once

#include <cstdint>
#include <memory>

#include "server/policy/eviction_order.h"

namespace kvloft {

std::unique_ptr<EvictionOrder> NewArcOrder(uint64_t capacity);

}  // namespace kvloft
