// ARC, Megiddo and Modha's adaptive replacement cache, extended to chunks of any size. Not
// thread-safe.
//
// Chunks that one request has used are in the recent list (the paper's T1), and those that several
// have used are in the frequent list (T2). Each has a ghost list of its evicted chunks (B1 and B2).
// When a ghost is stored again, the target size of its list grows.
#pragma once

#include <cstdint>
#include <memory>

#include "server/policy/eviction_order.h"

namespace kvloft {

std::unique_ptr<EvictionOrder> NewArcOrder(uint64_t capacity);

}  // namespace kvloft
