// The `adaptive` policy, a variant of LHD (least hit density). It samples groups of chunks that one
// request used last, and evicts from the group with the lowest forecast hit density, tail first.
// Until there is a forecast it is LRU, and a ShadowLru keeps it from falling far below LRU later.
// Not thread-safe.
#pragma once

#include <memory>

#include "server/policy/eviction_order.h"

namespace kvloft {

std::unique_ptr<EvictionOrder> NewAdaptiveOrder();

}  // namespace kvloft
