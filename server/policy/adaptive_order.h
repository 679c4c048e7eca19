// Evicts, tail first, what the latest forecast says is worth least. Without a forecast it is LRU.
#pragma once

#include <memory>

#include "server/policy/eviction_order.h"

namespace kvloft {

std::unique_ptr<EvictionOrder> NewAdaptiveOrder();

}  // namespace kvloft
